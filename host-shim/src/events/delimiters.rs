//! Finds the system prompt, the user's messages and the tools' results in a prompt with tools.
//!
//! No template is known in advance. An engine renders a few sample conversations, and whatever it
//! puts just before and after their texts is taken to delimit all such texts.

use std::borrow::Cow;
use std::collections::BTreeSet;

use memchr::memmem::{find, find_iter};
use serde_json::{Value, json};

/// Placeholders: for a text to find, for what the model writes, and for a tool's name or a call's id.
/// Mistral's templates accept only ids of nine letters and digits.
const TEXT: &str = "WarmpathText";
const REPLY: &str = "WarmpathReply";
const NAME: &str = "Warmpath9";
/// Each placeholder is reduced to one character in a rendering.
const TEXT_MARK: char = '\0';
const REPLY_MARK: char = '\x01';
const NAME_MARK: char = '\x02';

/// Long enough to tell roles apart, and short enough to leave out what varies around them.
const OPENER_CHARS: usize = 48;
const CLOSER_CHARS: usize = 16;
const SIGN_CHARS: usize = 24;
/// The longest name or id within an opener.
const MAX_NAME_BYTES: usize = 128;

/// What a chat template puts around the texts of a prompt with tools.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Delimiters {
    /// Text that only prompts with tools have. `None` if the template has no tools.
    sign: Option<String>,
    /// An opener may have one [`NAME_MARK`].
    openers: BTreeSet<String>,
    closers: BTreeSet<String>,
    /// What the template puts in the place of a missing system prompt.
    default_system: Option<String>,
}

/// The texts of a prompt, as far as the engine has stored it.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Texts<'a> {
    pub whole: Vec<Cow<'a, str>>,
    /// The start of one more, if the stored tokens end within it.
    pub cut: Option<&'a str>,
}

/// Openers sort first, so that an empty text is closed.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Edge {
    Open,
    Close,
}

impl Delimiters {
    /// The requests whose renderings [`Self::learn`] takes. The first has no tools. The others are
    /// in pairs that differ in their tools and arguments, since no delimiter may depend on those.
    pub(super) fn samples() -> Vec<Value> {
        // System, user, assistant, assistant with a call, and tool.
        const CONVERSATIONS: [&str; 4] = ["su", "u", "suctauctct", "uucttu"];
        let variants = [
            (
                json!({"a": REPLY}),
                json!({"properties": {"a": {"type": "string"}}}),
            ),
            (
                json!({}),
                json!({"properties": {"b": {"type": "integer"}}, "required": ["b"]}),
            ),
        ];
        let sample = |roles: &str, (arguments, schema): &(Value, Value)| {
            let function = json!({"name": NAME, "arguments": arguments.to_string()});
            let call = json!({"id": NAME, "type": "function", "function": function});
            let message = |role| match role {
                's' => json!({"role": "system", "content": TEXT}),
                'u' => json!({"role": "user", "content": TEXT}),
                'a' => json!({"role": "assistant", "content": REPLY}),
                'c' => json!({"role": "assistant", "content": REPLY, "tool_calls": [call]}),
                _ => json!({"role": "tool", "tool_call_id": NAME, "content": TEXT}),
            };
            let tool = json!({"name": NAME, "description": NAME, "parameters": schema});
            json!({
                "messages": Vec::from_iter(roles.chars().map(message)),
                "tools": [{"type": "function", "function": tool}],
            })
        };
        let pair = |roles| variants.iter().map(move |variant| sample(roles, variant));
        let mut samples = Vec::from_iter(CONVERSATIONS.into_iter().flat_map(pair));
        samples.insert(0, json!({"messages": samples[0]["messages"]}));
        samples
    }

    /// Learns from the rendering of each sample, which is `None` if the engine rejected it.
    pub(super) fn learn(renderings: &[Option<String>]) -> Self {
        let marked = Vec::from_iter(renderings.iter().map(|text| text.as_deref().map(mark)));
        let mut learned = Self::default();
        let [Some(without_tools), pairs @ ..] = &marked[..] else {
            return learned;
        };
        for pair in pairs.chunks(2) {
            let [Some(one), Some(other)] = pair else {
                continue;
            };
            let gaps = Vec::from_iter(one.split(TEXT_MARK).zip(other.split(TEXT_MARK)));
            for [before, after] in gaps.array_windows() {
                learned.openers.extend(opener(before.0, before.1));
                learned.closers.extend(closer(after.0, after.1));
            }
        }
        if let [Some(with_system), _, without_system, ..] = pairs {
            learned.sign = sign(without_tools, with_system);
            let texts = learned.texts(without_system.as_deref().unwrap_or_default());
            let first = texts.whole.first().filter(|it| !it.contains(TEXT_MARK));
            learned.default_system = first.map(|text| text.to_string());
        }
        learned
    }

    pub(super) fn has_tools(&self, prompt: &str) -> bool {
        let is_in_prompt = |sign: &String| find(prompt.as_bytes(), sign.as_bytes()).is_some();
        self.sign.as_ref().is_some_and(is_in_prompt)
    }

    /// A text ends at a closer, and starts after the last opener before that.
    pub(super) fn texts<'a>(&self, prompt: &'a str) -> Texts<'a> {
        let mut edges = Vec::new();
        for opener in &self.openers {
            edges.extend(ends_of(opener, prompt).map(|end| (end, Edge::Open)));
        }
        for closer in &self.closers {
            edges.extend(find_iter(prompt.as_bytes(), closer).map(|start| (start, Edge::Close)));
        }
        edges.sort_unstable();
        let (mut whole, mut open) = (Vec::new(), None);
        for (at, edge) in edges {
            match edge {
                Edge::Open => open = Some(at),
                Edge::Close => whole.extend(open.take().map(|start| unquoted(&prompt[start..at]))),
            }
        }
        whole.retain(|text| !text.is_empty() && !self.is_default_system(text));
        let cut = open.map(|start| &prompt[start..]);
        Texts { whole, cut }
    }

    fn is_default_system(&self, text: &str) -> bool {
        let default = self.default_system.as_deref().unwrap_or_default();
        match default.split_once(NAME_MARK) {
            // It lists the tools, so only its start is always the same.
            Some((start, _)) => !start.is_empty() && text.starts_with(first(start, SIGN_CHARS)),
            None => text == default,
        }
    }
}

fn mark(rendering: &str) -> String {
    let marks = [(TEXT, TEXT_MARK), (REPLY, REPLY_MARK), (NAME, NAME_MARK)];
    marks.iter().fold(rendering.into(), |text, (word, mark)| {
        text.replace(word, &mark.to_string())
    })
}

/// The common end of what precedes a text in two renderings.
fn opener(one: &str, other: &str) -> Option<String> {
    let common = same(one.chars().rev(), other.chars().rev()).count();
    let end = last(one, common.min(OPENER_CHARS))
        .rsplit(REPLY_MARK)
        .next()?;
    let start = (end.rmatch_indices(NAME_MARK).nth(1)).map_or(0, |(at, _)| at + 1);
    let opener = end[start..]
        .trim_start_matches(NAME_MARK)
        .trim_end_matches('"');
    (!opener.trim().is_empty() && !opener.ends_with(NAME_MARK)).then(|| opener.into())
}

/// The common start of what follows a text in two renderings.
fn closer(one: &str, other: &str) -> Option<String> {
    let common = same(one.chars(), other.chars()).skip_while(|it| *it == '"');
    let closer = String::from_iter(common.take(CLOSER_CHARS).take_while(|it| !is_mark(*it)));
    (!closer.trim().is_empty()).then_some(closer)
}

/// The template's own text around the first place where tools change a rendering.
fn sign(without: &str, with: &str) -> Option<String> {
    let common = same(without.chars(), with.chars());
    let (before, after) = with.split_at(common.map(char::len_utf8).sum());
    let after = first(after.split(is_mark).next()?, SIGN_CHARS);
    let before = last(
        before.rsplit(is_mark).next()?,
        SIGN_CHARS - after.chars().count(),
    );
    let sign = [before, after].concat().trim().to_owned();
    (!without.contains(&sign)).then_some(sign)
}

/// Where each occurrence of `opener` ends.
fn ends_of(opener: &str, prompt: &str) -> impl Iterator<Item = usize> {
    let (head, tail) = opener.split_once(NAME_MARK).unwrap_or((opener, ""));
    find_iter(prompt.as_bytes(), head).filter_map(move |start| {
        let name = start + head.len();
        let near = &prompt.as_bytes()[name..prompt.len().min(name + MAX_NAME_BYTES + tail.len())];
        Some(name + find(near, tail.as_bytes())? + tail.len())
    })
}

/// Some templates write a tool's result as a JSON string. The quotes are no part of a delimiter,
/// since vLLM adds them to a sample for gpt-oss, but not to a real prompt.
fn unquoted(text: &str) -> Cow<'_, str> {
    serde_json::from_str(text).map_or(Cow::Borrowed(text), Cow::Owned)
}

fn is_mark(character: char) -> bool {
    matches!(character, TEXT_MARK | REPLY_MARK | NAME_MARK)
}

/// The characters that both start with.
fn same<I: Iterator<Item = char>>(one: I, other: I) -> impl Iterator<Item = char> {
    one.zip(other).map_while(|(a, b)| (a == b).then_some(a))
}

fn first(text: &str, chars: usize) -> &str {
    let bytes: usize = text.chars().take(chars).map(char::len_utf8).sum();
    &text[..bytes]
}

fn last(text: &str, chars: usize) -> &str {
    let bytes: usize = text.chars().rev().take(chars).map(char::len_utf8).sum();
    &text[text.len() - bytes..]
}
