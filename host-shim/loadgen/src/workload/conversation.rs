//! Conversations: turns that follow one another, whose prompts are paths in a tree of text.

use std::{iter, sync::Arc, time::Duration};

use super::request::{Message, Role, Segment};

/// The conversations that the users of a closed loop replay. Cloning is cheap.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Conversations(pub(crate) Arc<[Conversation]>);

/// One session of an agent, with its subagents and forks.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Conversation {
    nodes: Vec<Node>,
    /// Each turn is listed after the one that it follows.
    pub turns: Vec<Turn>,
}

/// A text in a conversation's tree, named by its last segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Text(usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Node {
    parent: Option<Text>,
    /// A system message is the shared opening, which is the same in every replay.
    role: Role,
    segment: Segment,
    /// The tokens up to the end of this segment.
    tokens: u32,
    /// The messages up to this segment's.
    messages: u32,
}

/// One request of a conversation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Turn {
    /// The turn whose end starts the pause. `None` for the start of the conversation.
    pub after: Option<usize>,
    pub pause: Duration,
    /// 0 for the main agent.
    pub agent: u32,
    pub prompt: Text,
    /// The prompt and its reply.
    pub answered: Text,
}

/// What a chat template adds to a message, at most.
const TEMPLATE_TOKENS: u32 = 5;

impl Conversation {
    /// `start`, followed by a segment.
    pub fn append(&mut self, start: Option<Text>, role: Role, segment: Segment) -> Text {
        let before = start.map(|text| self.nodes[text.0]);
        let opens_message = before.is_none_or(|node| node.role != role);
        self.nodes.push(Node {
            parent: start,
            role,
            segment,
            tokens: before.map_or(0, |node| node.tokens) + segment.tokens,
            messages: before.map_or(0, |node| node.messages) + u32::from(opens_message),
        });
        Text(self.nodes.len() - 1)
    }

    /// `start`, followed by text that appears nowhere else.
    pub fn append_new(&mut self, start: Option<Text>, role: Role, tokens: u32) -> Text {
        let id = self.nodes.len() as u64;
        self.append(start, role, Segment { id, tokens })
    }

    /// The first `tokens` tokens of a text.
    pub fn truncate(&mut self, text: Text, tokens: u32) -> Option<Text> {
        let starts_before = |node: &Node| node.tokens - node.segment.tokens < tokens;
        let last = self.path(text).find(starts_before)?;
        let segment = Segment {
            tokens: last.segment.tokens - last.tokens.saturating_sub(tokens),
            ..last.segment
        };
        Some(self.append(last.parent, last.role, segment))
    }

    /// Adds a turn with a reply of `output_tokens`, and returns its index.
    pub fn add_turn(
        &mut self,
        after: Option<usize>,
        pause: Duration,
        agent: u32,
        prompt: Text,
        output_tokens: u32,
    ) -> usize {
        let answered = self.append_new(Some(prompt), Role::Assistant, output_tokens);
        self.turns.push(Turn {
            after,
            pause,
            agent,
            prompt,
            answered,
        });
        self.turns.len() - 1
    }

    pub fn tokens(&self, text: Text) -> u32 {
        self.nodes[text.0].tokens
    }

    /// Whether a turn and its reply fit in a model's context, with room for a chat template.
    pub fn fits(&self, turn: &Turn, context: u32) -> bool {
        let node = self.nodes[turn.answered.0];
        node.tokens + TEMPLATE_TOKENS * node.messages <= context
    }

    /// A text as messages, with each segment's id replaced by `rename`.
    pub fn messages(&self, text: Text, rename: impl Fn(Role, u64) -> u64) -> Vec<Message> {
        let path = Vec::from_iter(self.path(text));
        let messages = path.chunk_by(|a, b| a.role == b.role).rev().map(|nodes| {
            let segments = nodes.iter().rev().map(|node| Segment {
                id: rename(node.role, node.segment.id),
                ..node.segment
            });
            Message {
                role: nodes[0].role,
                segments: segments.collect(),
            }
        });
        messages.collect()
    }

    /// A text's nodes, the last one first.
    fn path(&self, text: Text) -> impl Iterator<Item = Node> {
        let parent = |node: &Node| Some(self.nodes[node.parent?.0]);
        iter::successors(Some(self.nodes[text.0]), parent)
    }
}
