//! A chat template in reverse: it splits a rendered prompt back into messages.

use serde::Serialize;

use super::delimiters::Delimiters;

/// Placeholder messages. The text that an engine renders around them is the template.
pub(super) const MARKS: [&str; 3] = ["WarmpathMarkA", "WarmpathMarkB", "WarmpathMarkC"];

/// The text that an engine puts before the first message and between the others.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Template {
    /// Before a prompt that is not a chat.
    start: String,
    before_user: String,
    /// Before a system message, and between it and the user's message.
    around_system: Option<(String, String)>,
    after_user: String,
    after_assistant: String,
    pub(super) with_tools: Delimiters,
}

/// A prompt as the client sent it, as far as the engine has stored it.
#[derive(Default)]
pub(super) struct Conversation<'a> {
    /// Set if the prompt is not a chat.
    pub plain_prompt: Option<&'a str>,
    pub messages: Vec<Message<'a>>,
    /// Whether the prompt or its last message may continue beyond what is stored.
    pub is_cut: bool,
    /// How many bytes of the rendered text this covers.
    pub length: usize,
}

#[derive(Serialize)]
pub(super) struct Message<'a> {
    pub role: &'static str,
    pub content: &'a str,
}

impl Template {
    /// Learns from three renderings: the first mark as a plain prompt, all marks as user, assistant
    /// and user, and the first two as system and user.
    pub fn learn(plain: &str, dialogue: Option<&str>, with_system: Option<&str>) -> Self {
        let [start] = before_marks(plain).unwrap_or_default();
        let dialogue = dialogue.and_then(before_marks);
        let [before_user, after_user, after_assistant] = dialogue.unwrap_or_default();
        Self {
            start,
            before_user,
            around_system: with_system.and_then(before_marks::<2>).map(Into::into),
            after_user,
            after_assistant,
            with_tools: Delimiters::default(),
        }
    }

    /// Leaves out an assistant's reply at the end, since the next turn may not repeat it.
    pub(super) fn parse<'a>(&self, text: &'a str) -> Conversation<'a> {
        let mut conversation = Conversation {
            length: text.len(),
            ..Conversation::default()
        };
        let system = self.around_system.as_ref();
        let openings = system.map(|(before, _)| ("system", before)).into_iter();
        let fitting = openings
            .chain([("user", &self.before_user)])
            .filter(|(_, opening)| !self.after_user.is_empty() && text.starts_with(*opening));
        // With a default system prompt, the user's opening starts like the system's. So the longer
        // one wins, and the user's wins a tie.
        let Some((mut role, opening)) = fitting.max_by_key(|(_, opening)| opening.len()) else {
            conversation.plain_prompt = Some(text.strip_prefix(&self.start).unwrap_or(text));
            conversation.is_cut = true;
            return conversation;
        };
        let mut rest = &text[opening.len()..];
        loop {
            let (separator, next) = match (role, system) {
                ("system", Some((_, after))) => (after, "user"),
                ("user", _) => (&self.after_user, "assistant"),
                _ => (&self.after_assistant, "user"),
            };
            let end = memchr::memmem::find(rest.as_bytes(), separator.as_bytes());
            let Some(end) = end.filter(|_| !separator.is_empty()) else {
                break;
            };
            let content = &rest[..end];
            conversation.messages.push(Message { role, content });
            (role, rest) = (next, &rest[end + separator.len()..]);
        }
        conversation.is_cut = role != "assistant" && !rest.is_empty();
        match conversation.is_cut {
            true => conversation.messages.push(Message {
                role,
                content: rest,
            }),
            false => conversation.length -= rest.len(),
        }
        conversation
    }
}

/// The text before each of the first `N` marks.
fn before_marks<const N: usize>(mut text: &str) -> Option<[String; N]> {
    let mut parts = [const { String::new() }; N];
    for (part, mark) in parts.iter_mut().zip(MARKS) {
        let (before, after) = text.split_once(mark)?;
        (*part, text) = (before.into(), after);
    }
    Some(parts)
}
