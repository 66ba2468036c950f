//! Finds the open route that a request calls, if any.
//!
//! A path is compared as an engine's server reads it: without the query, and percent-decoded once.
//! Servers disagree on `..`, `//`, `;` and a final newline, so paths with those match nothing.

mod opened;
mod pattern;
mod table;

use std::borrow::Cow;

pub use self::opened::AllowedControlRoutes;
pub use self::table::Kind;
use self::table::ROUTES;
use super::limits::MAX_MODEL_BYTES;
use crate::model::{Api, Attempt};

/// The most segments in front of a route.
const MAX_PREFIX_SEGMENTS: usize = 16;

/// Every route of OpenAI's Files and Batch APIs is at or below one of these.
pub const BATCH_PATHS: [&str; 2] = ["/v1/files", "/v1/batches"];

/// An open route.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// What the route is for.
    pub kind: Kind,
    /// The format of the route's body.
    pub api: Api,
}

impl Route {
    /// Whether a request leaves nothing behind if an engine refuses it, so that it may be sent again.
    pub fn is_inference(self) -> bool {
        matches!(self.kind, Kind::Inference | Kind::Keyless | Kind::Socket)
    }

    /// Whether requests on the route add no load, with or without a body.
    pub fn is_query(self) -> bool {
        matches!(
            self.kind,
            Kind::Object | Kind::Models | Kind::OllamaModels | Kind::Status
        )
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
        // Nothing under an engine's own `/v1` or `/v2` counts as a prefix.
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

    /// The model that the query names.
    pub fn model(&self) -> Option<String> {
        let mut model = self.parameter("model")?.into_owned();
        model.truncate(model.floor_char_boundary(MAX_MODEL_BYTES));
        Some(model)
    }

    /// The last value of a query parameter, as Python's servers read it, unless that value is
    /// empty.
    pub fn parameter(&self, name: &str) -> Option<Cow<'a, str>> {
        let named = form_urlencoded::parse(self.query).filter(|(key, _)| key == name);
        Some(named.last()?.1).filter(|value| !value.is_empty())
    }

    /// Whether the path empties an engine's prefix cache.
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

    /// The path, followed by what remains of it as each possible prefix segment is removed.
    fn endings(&self) -> impl Iterator<Item = &str> {
        let endings = std::iter::successors(Some(&*self.decoded), |path| {
            let path = path.strip_prefix('/')?;
            let (segment, rest) = path.split_at_checked(path.find('/')?)?;
            (pattern::is_plain(segment) && !table::takes_any_ending(segment)).then_some(rest)
        });
        endings.take(MAX_PREFIX_SEGMENTS + 1)
    }
}

/// The built-in route for the first of `endings` that has one.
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

/// Whether an engine may read a request's body as JSON. Calls `header` as seldom as possible.
pub fn has_readable_body(api: Api, header: impl Fn(&str) -> Option<Vec<u8>>) -> bool {
    // Ollama and llama.cpp ignore the content type, and FastAPI assumes JSON if there is none.
    let may_be_json = api != Api::Other || {
        let content_type = header("content-type")
            .unwrap_or_default()
            .to_ascii_lowercase();
        let media_type = content_type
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

/// Whether the Envoy route with this name only holds requests until they have a replica. Its short
/// idle time-out frees the requests that a crashed filter was holding.
pub fn is_waiting_route(route_name: &[u8]) -> bool {
    route_name.ends_with(WAITING_SUFFIX) || route_name == Attempt::ROUTE.as_bytes()
}
