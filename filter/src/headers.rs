//! All of a message's headers, from one host call. That is cheaper than a call for each that is wanted.

use proxy_wasm::hostcalls;
use proxy_wasm::types::MapType;

#[derive(Default)]
pub struct Headers(pub Vec<(String, Vec<u8>)>);

impl Headers {
    /// As they stand now. Envoy refuses names that are no text, on which the SDK would panic.
    pub fn read(map: MapType) -> Self {
        Self(hostcalls::get_map_bytes(map).unwrap_or_default())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.0.iter().map(|(name, value)| (&**name, &**value))
    }

    pub fn get(&self, wanted: &str) -> Option<&[u8]> {
        let (_, value) = self.iter().find(|(name, _)| *name == wanted)?;
        Some(value)
    }

    pub fn copy(&self, name: &str) -> Option<Vec<u8>> {
        self.get(name).map(Into::into)
    }
}
