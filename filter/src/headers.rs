//! All of a message's headers, from one host call. That is cheaper than a call for each that is wanted.

use std::ops::Range;

use proxy_wasm::types::MapType;

use crate::host;

/// Left as Envoy serialised them, since the SDK's two allocations for each would cost more than the call.
#[derive(Default)]
pub struct Headers {
    bytes: Vec<u8>,
    /// Where each name and value is.
    spans: Vec<(Range<usize>, Range<usize>)>,
}

impl Headers {
    /// As they stand now.
    pub fn read(map: MapType) -> Self {
        let bytes = host::serialised_headers(map);
        // Their count, two lengths for each, and then each text with a zero behind it.
        let (words, _) = bytes.as_chunks();
        let mut numbers = words.iter().map(|word| u32::from_le_bytes(*word) as usize);
        let count = numbers.next().unwrap_or(0);
        let mut spans = Vec::with_capacity(count);
        let mut start = 4 + 8 * count;
        while spans.len() < count
            && let Some((name, value)) = numbers.next().zip(numbers.next())
        {
            let middle = start + name + 1;
            spans.push((start..start + name, middle..middle + value));
            start = middle + value + 1;
        }
        Self { bytes, spans }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.spans.iter().filter_map(|(name, value)| {
            let name = str::from_utf8(self.bytes.get(name.clone())?).ok()?;
            Some((name, self.bytes.get(value.clone())?))
        })
    }

    pub fn get(&self, wanted: &str) -> Option<&[u8]> {
        let mut spans = self.spans.iter();
        let (_, value) =
            spans.find(|(name, _)| self.bytes.get(name.clone()) == Some(wanted.as_bytes()))?;
        self.bytes.get(value.clone())
    }

    pub fn copy(&self, name: &str) -> Option<Vec<u8>> {
        self.get(name).map(Into::into)
    }
}
