//! The bootstrap fields go in, and every other member stays as it was written.

use std::fmt;

use serde::Deserializer;
use serde::de::{MapAccess, Visitor};
use serde_json::value::RawValue;
use warmpath_core::inspect::{Bootstrap, Inspector};
use warmpath_core::model::Api;

use crate::scanner::{inspect, is_json, without_mark};

const FIELDS: [&str; 3] = ["bootstrap_host", "bootstrap_port", "bootstrap_room"];

pub fn check(body: &[u8]) {
    let bootstrap = Bootstrap {
        host: "p".into(),
        port: Some(1),
        room: (1 << 62) - 1,
        ranks: 2,
    };
    let splice = |body| Inspector::default().split(Api::Generate, body, &bootstrap, [None; 2]);
    let Ok(spliced) = splice(body) else {
        return assert!(inspect(Api::Generate, body).is_err());
    };
    assert!(is_json(&spliced.prefill) || !is_json(body));
    let prompt = |body| inspect(Api::Generate, body).ok().map(|seen| seen.prompt);
    if let Some(before) = prompt(body) {
        assert_eq!(prompt(&spliced.prefill), Some(before));
    }
    assert_eq!(splice(&spliced.prefill).unwrap().prefill, spliced.prefill);

    let Some(mut before) = members(without_mark(body)) else {
        return;
    };
    let mut after = members(&spliced.prefill).unwrap();
    let values = |name| after.iter().filter(move |(key, _)| key == name);
    assert!(FIELDS.iter().all(|field| values(*field).count() == 1));
    if let Some(id) = spliced.request_id {
        let (_, last) = values("rid").next_back().unwrap();
        assert!(last.contains(&id));
    }
    for members in [&mut before, &mut after] {
        members.retain(|(key, _)| {
            let key = key.to_lowercase().replace('\u{17f}', "s");
            key != "rid" && !FIELDS.contains(&&*key)
        });
    }
    assert_eq!(before, after);
}

/// In order, with repeats, and each value as written.
fn members(body: &[u8]) -> Option<Vec<(String, &str)>> {
    let json = &mut serde_json::Deserializer::from_slice(body);
    json.deserialize_map(Members).ok()
}

struct Members;

impl<'a> Visitor<'a> for Members {
    type Value = Vec<(String, &'a str)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut members = Vec::new();
        while let Some((key, value)) = map.next_entry::<String, &RawValue>()? {
            members.push((key, value.get()));
        }
        Ok(members)
    }
}
