//! A configuration written as a `google.protobuf.Struct`, which Envoy hands over as wire bytes.

use prost::Message;
use prost_types::value::Kind;
use serde_json::Value;

/// The document in `bytes`, if they are a `Struct` and not a text.
pub(super) fn decode(bytes: &[u8]) -> Option<Value> {
    let decoded = prost_types::Struct::decode(bytes).ok()?;
    // A text can start like a `Struct`, with a newline, but then decodes to skipped fields.
    let is_whole = decoded.encoded_len() == bytes.len()
        && decoded.fields.values().all(|value| value.kind.is_some());
    (is_whole && !bytes.is_empty()).then(|| to_json(Some(Kind::StructValue(decoded))))
}

fn to_json(kind: Option<Kind>) -> Value {
    match kind {
        None | Some(Kind::NullValue(_)) => Value::Null,
        Some(Kind::BoolValue(flag)) => flag.into(),
        Some(Kind::StringValue(text)) => text.into(),
        // Every number arrives as a double, but counts must be integers.
        Some(Kind::NumberValue(number)) if number == number as i64 as f64 => (number as i64).into(),
        Some(Kind::NumberValue(number)) => number.into(),
        Some(Kind::ListValue(list)) => list
            .values
            .into_iter()
            .map(|item| to_json(item.kind))
            .collect(),
        Some(Kind::StructValue(map)) => map
            .fields
            .into_iter()
            .map(|(key, value)| (key, to_json(value.kind)))
            .collect(),
    }
}
