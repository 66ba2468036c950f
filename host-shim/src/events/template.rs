//! A chat template in reverse: what an engine puts around the messages, learned from two probes.

/// Stand in for messages in a probe.
pub(super) const MARKS: [&str; 3] = ["WarmpathMarkA", "WarmpathMarkB", "WarmpathMarkC"];

/// The text before the first message and between the others.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Template {
    /// Before a prompt that is no chat.
    start: String,
    before_user: String,
    /// Before a system message, and between that and the user's.
    around_system: Option<(String, String)>,
    after_user: String,
    after_assistant: String,
}

/// A prompt as it was sent, as far as it is stored.
#[derive(Debug, PartialEq)]
pub(super) struct Conversation<'a> {
    /// Roles and contents. A plain prompt is one message without a role.
    pub messages: Vec<(Option<&'static str>, &'a str)>,
    /// Whether the last may go on.
    pub is_cut: bool,
    /// The bytes up to the end of the last.
    pub length: usize,
}

impl Template {
    /// From how the engine renders the first mark alone, the marks as user, assistant and user,
    /// and the first two as system and user.
    pub fn learn(plain: &str, dialogue: Option<&str>, with_system: Option<&str>) -> Self {
        let mut template = Self {
            start: between(plain, 1)
                .map(|[start, ..]| start)
                .unwrap_or_default(),
            ..Self::default()
        };
        if let Some([before_user, after_user, after_assistant]) =
            dialogue.and_then(|text| between(text, 3))
        {
            template = Self {
                before_user,
                after_user,
                after_assistant,
                ..template
            };
            template.around_system = with_system
                .and_then(|text| between(text, 2))
                .map(|[before, after, _]| (before, after));
        }
        template
    }

    /// An answer that no message follows is left out, since the next turn may not repeat it.
    pub(super) fn parse<'a>(&self, text: &'a str) -> Conversation<'a> {
        let system = self.around_system.as_ref();
        let openings = [
            Some(("user", &self.before_user)),
            system.map(|(before, _)| ("system", before)),
        ];
        let fitting = openings
            .into_iter()
            .flatten()
            .filter(|(_, opening)| !self.after_user.is_empty() && text.starts_with(*opening));
        // A default system prompt makes the user's opening start like the system's.
        let Some((mut role, opening)) =
            fitting.max_by_key(|(role, opening)| (opening.len(), *role == "user"))
        else {
            let prompt = text.strip_prefix(&self.start).unwrap_or(text);
            return Conversation {
                messages: vec![(None, prompt)],
                is_cut: true,
                length: text.len(),
            };
        };
        let (mut rest, mut messages) = (&text[opening.len()..], Vec::new());
        loop {
            let (separator, next) = match (role, system) {
                ("system", Some((_, after))) => (after, "user"),
                ("user", _) => (&self.after_user, "assistant"),
                _ => (&self.after_assistant, "user"),
            };
            let Some(end) = memchr::memmem::find(rest.as_bytes(), separator.as_bytes())
                .filter(|_| !separator.is_empty())
            else {
                let is_cut = role != "assistant" && !rest.is_empty();
                messages.extend(is_cut.then_some((Some(role), rest)));
                return Conversation {
                    messages,
                    is_cut,
                    length: text.len() - if is_cut { 0 } else { rest.len() },
                };
            };
            messages.push((Some(role), &rest[..end]));
            (role, rest) = (next, &rest[end + separator.len()..]);
        }
    }
}

/// What stands before each of the first `count` marks.
fn between(mut text: &str, count: usize) -> Option<[String; 3]> {
    let mut parts: [String; 3] = Default::default();
    for (part, mark) in parts.iter_mut().zip(MARKS).take(count) {
        let (before, after) = text.split_once(mark)?;
        (*part, text) = (before.into(), after);
    }
    Some(parts)
}
