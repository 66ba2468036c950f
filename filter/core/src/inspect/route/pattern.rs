//! A route's method and path, as the table and the operator write them.
//!
//! In a path, `{name}` stands for one segment, and a final `{*name}` for all that follow.

/// Whether a route of the method `own` takes a request with `method`.
pub(super) fn takes(own: &str, method: &str) -> bool {
    // A browser sends OPTIONS ahead of any other method.
    own == method || method == "OPTIONS" || (own, method) == ("GET", "HEAD")
}

/// If `path` matches `pattern`, the value of the pattern's first placeholder, if it has one.
pub(super) fn find<'a>(pattern: &str, mut path: &'a str) -> Option<Option<&'a str>> {
    let mut first = None;
    for wanted in pattern.split('/').skip(1) {
        path = path.strip_prefix('/')?;
        if wanted.starts_with("{*") {
            // A model may be named by an absolute path, whose first segment is empty.
            let rest = path.strip_prefix('/').unwrap_or(path);
            return rest.split('/').all(is_plain).then(|| first.or(Some(path)));
        }
        if wanted.starts_with('{') {
            let (segment, rest) = path.split_at_checked(path.find('/').unwrap_or(path.len()))?;
            first = first.or(Some(is_plain(segment).then_some(segment)?));
            path = rest;
        } else {
            path = path.strip_prefix(wanted)?;
        }
    }
    path.is_empty().then_some(first)
}

/// Whether every server reads a decoded segment literally, even a server that decodes it again.
pub(super) fn is_plain(segment: &str) -> bool {
    let is_special = |c: char| c.is_control() || c.is_whitespace() || "\\%;?#".contains(c);
    !matches!(segment, "" | "." | "..") && !segment.contains(is_special)
}

/// Whether `pattern` can match a path.
pub(super) fn is_valid(pattern: &str) -> bool {
    let mut segments = pattern.split('/').skip(1).peekable();
    while let Some(segment) = segments.next() {
        let name = segment.strip_prefix('{').and_then(|s| s.strip_suffix('}'));
        let text = match name {
            Some(name) if segments.peek().is_none() => name.strip_prefix('*').unwrap_or(name),
            name => name.unwrap_or(segment),
        };
        if !is_plain(text) || text.contains(['{', '}', '*']) {
            return false;
        }
    }
    true
}
