//! The routes that the operator opens.

use serde::Deserialize;
use serde_json::Value;

use super::pattern;

const METHODS: [&str; 7] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];

/// The routes that clients may call beside the inference routes: `true` for all, or a list such as
/// `[POST /flush_cache]`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Value")]
pub struct AllowedControlRoutes {
    are_all_open: bool,
    /// Each path with its method, or with `None` if any method is allowed.
    listed: Vec<(Option<&'static str>, String)>,
}

impl AllowedControlRoutes {
    /// If one of a path's `endings` is open, the id that the ending names, if any.
    pub(super) fn find<'a>(
        &self,
        method: &str,
        mut endings: impl Iterator<Item = &'a str>,
    ) -> Option<Option<&'a str>> {
        let found = endings.find_map(|ending| {
            let routes = self.listed.iter();
            routes
                .filter(|(own, _)| own.is_none_or(|own| pattern::takes(own, method)))
                .find_map(|(_, path)| pattern::find(path, ending))
        });
        found.or(self.are_all_open.then_some(None))
    }
}

impl TryFrom<Value> for AllowedControlRoutes {
    type Error = String;

    fn try_from(written: Value) -> Result<Self, String> {
        let (are_all_open, routes) = match written {
            Value::Bool(are_all_open) => (are_all_open, Vec::new()),
            Value::Array(routes) => (false, routes),
            _ => return Err("write true, false or a list such as [POST /flush_cache]".into()),
        };
        let listed = routes.iter().map(|route| {
            route.as_str().and_then(read).ok_or_else(|| {
                format!("{route} is not a route such as \"POST /flush_cache\" or \"GET /v1/files/{{id}}\"")
            })
        });
        Ok(Self {
            are_all_open,
            listed: listed.collect::<Result<_, _>>()?,
        })
    }
}

fn read(route: &str) -> Option<(Option<&'static str>, String)> {
    let method = |word: &str| METHODS.into_iter().find(|m| m.eq_ignore_ascii_case(word));
    let (method, path) = match route.trim().split_once(' ') {
        Some((word, path)) => (Some(method(word)?), path.trim_start()),
        None => (None, route.trim()),
    };
    // As in a request, a final slash is no part of the path.
    let path = match path.trim_matches('/') {
        "" => (path == "/").then(String::new)?,
        path => format!("/{path}"),
    };
    pattern::is_valid(&path).then_some((method, path))
}
