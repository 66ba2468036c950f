//! One replica's settings: a URL alone, or a map.

use std::fmt;
use std::net::Ipv6Addr;
use std::num::{NonZeroU32, NonZeroU64};
use std::str::FromStr;

use serde::Deserialize;
use serde::de::{self, Deserializer, MapAccess, Visitor};
use serde_json::Value;

/// One engine behind the proxy.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ReplicaConfig {
    /// Where it listens.
    pub url: ReplicaUrl,
    /// The key for the shim's own calls. Clients' requests keep their own credentials.
    pub api_key: Option<Secret>,
    /// The size of its KV cache, overriding what it reports.
    pub cache_tokens: Option<NonZeroU64>,
    /// The models that it serves, overriding what it lists.
    pub models: Option<Vec<String>>,
    /// The most requests that it is given at once.
    pub max_ongoing_requests: Option<NonZeroU32>,
    /// The budget of one of its steps, of which a class's threshold may be a fraction.
    pub max_num_batched_tokens: Option<NonZeroU64>,
}

/// Where the shim finds a secret. The document never holds one.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Value")]
pub enum Secret {
    /// In this environment variable.
    Env(String),
    /// In this file.
    File(String),
}

impl TryFrom<Value> for Secret {
    type Error = &'static str;

    // By hand, because serde's errors would print a secret that was written here by mistake.
    fn try_from(written: Value) -> Result<Self, Self::Error> {
        let only = written
            .as_object()
            .filter(|map| map.len() == 1)
            .and_then(|map| map.iter().next());
        match only {
            Some((key, Value::String(name))) if key == "env" => Ok(Self::Env(name.clone())),
            Some((key, Value::String(path))) if key == "file" => Ok(Self::File(path.clone())),
            _ => Err("name the secret instead of writing it: use {env: NAME} or {file: PATH}"),
        }
    }
}

/// A replica's scheme, host and port, normalised so that equal replicas have equal URLs.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "String")]
pub struct ReplicaUrl {
    tls: bool,
    host: String,
    port: u16,
}

impl ReplicaUrl {
    /// Whether the scheme is https.
    pub fn is_tls(&self) -> bool {
        self.tls
    }

    /// A name or an IP address, without brackets.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The written port, or the scheme's.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// `host:port`, as a `Host` header has it.
    pub fn authority(&self) -> String {
        if self.host.contains(':') {
            format!("[{}]:{}", self.host, self.port)
        } else {
            format!("{}:{}", self.host, self.port)
        }
    }
}

impl FromStr for ReplicaUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains('@') {
            return Err("a replica's URL cannot hold credentials; use `api_key`".into());
        }
        let invalid = |cure: &str| format!("`{text}` is not a replica URL: {cure}");
        let uri: http::Uri = text
            .trim()
            .parse()
            .map_err(|_| invalid("write it like http://gpu-1:8000"))?;
        let tls = match uri.scheme_str() {
            Some("http") => false,
            Some("https") => true,
            _ => return Err(invalid("start it with http:// or https://")),
        };
        // OpenAI clients are given `…/v1`, so users paste that here too.
        if !matches!(uri.path().trim_end_matches('/'), "" | "/v1") || uri.query().is_some() {
            return Err(invalid("leave out the path, since requests keep their own"));
        }
        let written_host = uri.host().filter(|host| !host.is_empty());
        let written_host = written_host.ok_or_else(|| invalid("it has no host"))?;
        let port = match uri
            .authority()
            .and_then(|all| all.as_str().strip_prefix(written_host))
        {
            Some("") if tls => 443,
            Some("") => 80,
            _ => uri
                .port_u16()
                .filter(|port| *port > 0)
                .ok_or_else(|| invalid("use a port from 1 to 65535"))?,
        };
        let host = match written_host
            .strip_prefix('[')
            .and_then(|host| host.strip_suffix(']'))
        {
            Some(address) => Ipv6Addr::from_str(address)
                .map_err(|_| invalid("the brackets hold no IPv6 address"))?
                .to_string(),
            None if written_host.contains([',', ';']) => return Err(invalid("give one host")),
            None => written_host.to_ascii_lowercase(),
        };
        Ok(Self { tls, host, port })
    }
}

impl TryFrom<String> for ReplicaUrl {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for ReplicaUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = if self.tls { "https" } else { "http" };
        write!(f, "{scheme}://{}", self.authority())
    }
}

/// Either form. An untagged enum would lose the cause and the path of an error.
pub(super) struct Written(pub(super) ReplicaConfig);

impl<'de> Deserialize<'de> for Written {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(UrlOrMap).map(Self)
    }
}

struct UrlOrMap;

impl<'de> Visitor<'de> for UrlOrMap {
    type Value = ReplicaConfig;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a URL, or a map with the key `url`")
    }

    fn visit_str<E: de::Error>(self, url: &str) -> Result<ReplicaConfig, E> {
        let url = url.parse().map_err(E::custom)?;
        Ok(ReplicaConfig {
            url,
            api_key: None,
            cache_tokens: None,
            models: None,
            max_ongoing_requests: None,
            max_num_batched_tokens: None,
        })
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<ReplicaConfig, A::Error> {
        ReplicaConfig::deserialize(de::value::MapAccessDeserializer::new(map))
    }
}
