//! Which open route a request calls, if any.
//!
//! A path is compared as an engine's server reads it: without the query, and percent-decoded once.
//! Servers differ on all else, such as `..`, `//`, `;` and a final newline, so those match nothing.

mod opened;
mod pattern;
mod table;

use std::borrow::Cow;

pub use self::opened::AllowedControlRoutes;
use self::table::ROUTES;
use crate::inspect::MAX_MODEL_BYTES;
use crate::model::{Api, Attempt};

/// The most segments in front of a route.
const MAX_PREFIX_SEGMENTS: usize = 16;

/// An open route.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// What it is for.
    pub kind: Kind,
    /// Where its body has a prompt.
    pub api: Api,
}

/// What a route is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// It runs a model or its tokenizer, and answers with the result.
    Inference,
    /// The same, but vLLM does not check its API key there.
    Keyless,
    /// The same, over a WebSocket.
    Socket,
    /// It starts work whose result the engine keeps under an id.
    Job,
    /// It reads, cancels or deletes what the engine keeps.
    Object,
    /// It lists the models in OpenAI's shape, or describes one.
    Models,
    /// Any replica can answer it, at no cost.
    Status,
    /// The operator has opened it.
    Opened,
}

impl Route {
    /// Whether a request leaves nothing behind if an engine refuses it, so that it may be sent again.
    pub fn is_inference(self) -> bool {
        matches!(self.kind, Kind::Inference | Kind::Keyless | Kind::Socket)
    }

    /// Whether its requests are no load, with or without a body.
    pub fn is_query(self) -> bool {
        matches!(self.kind, Kind::Object | Kind::Models | Kind::Status)
    }
}

/// A request's path and query.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Path<'a> {
    decoded: Cow<'a, str>,
    query: &'a [u8],
}

impl<'a> Path<'a> {
    /// Reads a request target, such as `/team/v1/completions?api-version=1`.
    pub fn new(target: &'a [u8]) -> Self {
        let mut parts = target.splitn(2, |byte| *byte == b'?');
        let path = parts.next().unwrap_or_default();
        // Engines redirect such a path to the one without the slash.
        let path = path.strip_suffix(b"/").unwrap_or(path);
        Self {
            decoded: percent_encoding::percent_decode(path).decode_utf8_lossy(),
            query: parts.next().unwrap_or_default(),
        }
    }

    /// The route that `method` calls here, with the object or model that the path names.
    /// `None` if it is closed.
    pub fn route(
        &self,
        method: &str,
        opened: &AllowedControlRoutes,
    ) -> Option<(Route, Option<&str>)> {
        let route = |kind, api| Route { kind, api };
        // An engine's own routes under its `/v1` are no prefixes.
        let mut is_own = false;
        let endings = self.endings().take_while(|ending| {
            let is_next_own = ending.starts_with("/v1/") || ending.starts_with("/v2/");
            !std::mem::replace(&mut is_own, is_next_own)
        });
        let found = listed(method, endings).or_else(|| {
            let id = opened.find(method, self.endings())?;
            Some((route(Kind::Opened, self.api()), id))
        })?;
        Some(match method {
            "HEAD" if found.0.kind == Kind::Models => (route(Kind::Status, Api::Other), None),
            "OPTIONS" if found.0.kind != Kind::Opened => (route(Kind::Status, Api::Other), None),
            _ => found,
        })
    }

    /// The API whose prompts this path takes, or [`Api::Other`].
    pub fn api(&self) -> Api {
        match listed("POST", self.endings()) {
            Some((route, _)) => route.api,
            // SageMaker's name for chat, which only an operator opens.
            None if self.decoded.ends_with("/invocations") => Api::Chat,
            None => Api::Other,
        }
    }

    /// The model that its query names.
    pub fn model(&self) -> Option<String> {
        let mut model = self.parameter("model")?.into_owned();
        model.truncate(model.floor_char_boundary(MAX_MODEL_BYTES));
        Some(model)
    }

    /// The last value of a parameter of its query, as Python's servers take it, unless that is empty.
    pub fn parameter(&self, name: &str) -> Option<Cow<'a, str>> {
        let named = form_urlencoded::parse(self.query).filter(|(key, _)| key == name);
        Some(named.last()?.1).filter(|value| !value.is_empty())
    }

    /// Whether it empties an engine's prefix cache.
    pub fn clears_cache(&self) -> bool {
        self.decoded.ends_with("/reset_prefix_cache") || self.decoded.ends_with("/flush_cache")
    }

    /// Whether Anthropic's clients call this path.
    pub fn is_anthropic(&self) -> bool {
        self.decoded.ends_with("/messages") || self.decoded.contains("/v1/messages/")
    }

    pub(crate) fn starts_with(&self, segments: &str) -> bool {
        let rest = self.decoded.strip_prefix(segments.trim_end_matches('/'));
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }

    /// The path, and then what is left of it after each segment that may be a prefix.
    fn endings(&self) -> impl Iterator<Item = &str> {
        let endings = std::iter::successors(Some(&*self.decoded), |path| {
            let path = path.strip_prefix('/')?;
            let (segment, rest) = path.split_at_checked(path.find('/')?)?;
            (pattern::is_plain(segment) && !table::takes_any_ending(segment)).then_some(rest)
        });
        endings.take(MAX_PREFIX_SEGMENTS + 1)
    }
}

/// The route of the table that has the first of `endings`.
fn listed<'a>(
    method: &str,
    mut endings: impl Iterator<Item = &'a str>,
) -> Option<(Route, Option<&'a str>)> {
    endings.find_map(|ending| {
        let mut rows = ROUTES.iter();
        rows.find_map(|&(own, path, kind, api)| {
            let id = pattern::takes(own, method).then(|| pattern::find(path, ending))??;
            Some((Route { kind, api }, id))
        })
    })
}

/// Whether an engine may read a request's body as JSON. `header` is asked for as little as possible.
pub fn has_readable_body(api: Api, header: impl Fn(&str) -> Option<Vec<u8>>) -> bool {
    // Ollama and llama.cpp ignore the label, and FastAPI takes a body without one for JSON.
    let may_be_json = api != Api::Other || {
        let label = header("content-type")
            .unwrap_or_default()
            .to_ascii_lowercase();
        let media_type = label
            .split(|byte| *byte == b';')
            .next()
            .unwrap_or_default()
            .trim_ascii();
        media_type.is_empty() || media_type.ends_with(b"json")
    };
    may_be_json
        // An upgrade is a GET whose stream stays open.
        && header(":method").is_some_and(|method| method == b"POST" || method == b"PUT")
}

pub(crate) const WAITING_SUFFIX: &[u8] = b"-waiting";

/// Whether an Envoy route of this name only holds requests until they have a replica, when another
/// route takes them. Its short idle time-out ends those that a crashed filter was holding.
pub fn is_waiting_route(route_name: &[u8]) -> bool {
    route_name.ends_with(WAITING_SUFFIX) || route_name == Attempt::ROUTE.as_bytes()
}
