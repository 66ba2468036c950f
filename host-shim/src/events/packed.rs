//! MessagePack values that are read where they lie. A tree of them would take 32 bytes for each token.

use rmp::Marker;
use rmp::decode::{self, read_array_len, read_bin_len, read_map_len, read_str_from_slice};

/// The bytes of one value.
#[derive(Clone, Copy)]
pub struct Packed<'a>(&'a [u8]);

impl<'a> Packed<'a> {
    /// Takes the next value off `input`, however deep it nests.
    pub fn take(input: &mut &'a [u8]) -> Option<Self> {
        let (whole, mut values) = (*input, 1_u64);
        while values > 0 {
            let (bytes, inner) = extent(input)?;
            input.split_off(..bytes)?;
            values = values - 1 + inner;
        }
        Some(Self(&whole[..whole.len() - input.len()]))
    }

    pub fn is_nil(self) -> bool {
        self.0 == [Marker::Null.to_u8()]
    }

    pub fn integer<T: TryFrom<i128>>(mut self) -> Option<T> {
        decode::read_int::<i128, _>(&mut self.0)
            .ok()?
            .try_into()
            .ok()
    }

    pub fn number(self) -> Option<f64> {
        let double = decode::read_f64(&mut { self.0 }).ok();
        double
            .or_else(|| decode::read_f32(&mut { self.0 }).ok().map(f64::from))
            .or_else(|| self.integer::<i64>().map(|whole| whole as f64))
    }

    pub fn text(self) -> Option<&'a str> {
        read_str_from_slice(self.0).ok().map(|(text, _)| text)
    }

    pub fn bytes(mut self) -> Option<&'a [u8]> {
        read_bin_len(&mut self.0).ok().map(|_| self.0)
    }

    pub fn elements(mut self) -> Option<impl Iterator<Item = Self>> {
        read_array_len(&mut self.0).ok()?;
        Some(std::iter::from_fn(move || Self::take(&mut self.0)))
    }

    /// An array of nothing but integers, in one pass.
    pub fn integers(mut self) -> Option<Vec<u32>> {
        let length = read_array_len(&mut self.0).ok()?;
        let mut integers = Vec::with_capacity(length as usize);
        for _ in 0..length {
            integers.push(decode::read_int(&mut self.0).ok()?);
        }
        Some(integers)
    }
}

/// Takes a record off `input`: a map with these `names`, or an array in their order. Any other value has no fields.
pub fn take_fields<'a, const N: usize>(
    input: &mut &'a [u8],
    names: [&str; N],
) -> Option<(bool, [Option<Packed<'a>>; N])> {
    let mut fields = [None; N];
    let (is_map, length) = match Marker::from_u8(*input.first()?) {
        Marker::FixMap(_) | Marker::Map16 | Marker::Map32 => (true, read_map_len(input).ok()?),
        Marker::FixArray(_) | Marker::Array16 | Marker::Array32 => {
            (false, read_array_len(input).ok()?)
        }
        _ => return Packed::take(input).map(|_| (false, fields)),
    };
    for index in 0..length as usize {
        let place = match is_map {
            true => Packed::take(input)?
                .text()
                .and_then(|key| names.iter().position(|name| *name == key)),
            false => Some(index),
        };
        let value = Packed::take(input)?;
        if let Some(field) = place.and_then(|place| fields.get_mut(place)) {
            *field = Some(value).filter(|value| !value.is_nil());
        }
    }
    Some((is_map, fields))
}

/// Takes a value's head off `input`, and tells how many bytes and how many values belong to it.
fn extent(input: &mut &[u8]) -> Option<(usize, u64)> {
    use Marker::*;
    let marker = Marker::from_u8(*input.split_off_first()?);
    let mut length = |width: usize| {
        let bytes = input.split_off(..width)?;
        Some(
            bytes
                .iter()
                .fold(0, |length, byte| length << 8 | usize::from(*byte)),
        )
    };
    Some(match marker {
        FixPos(_) | FixNeg(_) | Null | True | False => (0, 0),
        U8 | I8 => (1, 0),
        U16 | I16 | FixExt1 => (2, 0),
        U32 | I32 | F32 => (4, 0),
        U64 | I64 | F64 => (8, 0),
        FixExt2 => (3, 0),
        FixExt4 => (5, 0),
        FixExt8 => (9, 0),
        FixExt16 => (17, 0),
        FixStr(bytes) => (bytes.into(), 0),
        Str8 | Bin8 => (length(1)?, 0),
        Str16 | Bin16 => (length(2)?, 0),
        Str32 | Bin32 => (length(4)?, 0),
        Ext8 => (length(1)? + 1, 0),
        Ext16 => (length(2)? + 1, 0),
        Ext32 => (length(4)? + 1, 0),
        FixArray(values) => (0, values.into()),
        Array16 => (0, length(2)? as u64),
        Array32 => (0, length(4)? as u64),
        FixMap(pairs) => (0, 2 * u64::from(pairs)),
        Map16 => (0, 2 * length(2)? as u64),
        Map32 => (0, 2 * length(4)? as u64),
        Reserved => return None,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_value_of_any_width_ends_where_its_encoder_ended_it() {
        let sized = [0, 15, 16, 32, 256, 70_000].into_iter().flat_map(|size| {
            let map =
                serde_json::Map::from_iter((0..size).map(|key| (key.to_string(), json!([key]))));
            [json!("x".repeat(size)), json!(vec![-300; size]), map.into()]
        });
        let scalars = (0..64).flat_map(|bit| [json!(1_u64 << bit), json!(-1_i64 << bit)]);
        for value in sized.chain(scalars).chain([json!([null, true, 0.5])]) {
            let bytes = rmp_serde::to_vec(&value).unwrap();
            let followed = [&bytes[..], b"rest"].concat();
            let mut input = &followed[..];
            assert_eq!(
                (Packed::take(&mut input).unwrap().0, input),
                (&bytes[..], &b"rest"[..])
            );
            assert!(Packed::take(&mut &bytes[..bytes.len() - 1]).is_none());
        }
    }
}
