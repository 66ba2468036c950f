//! Rebuilds a conversation's text from the hash ids of its prompts.
//!
//! Ids cover only whole blocks, and do not say which blocks were a reply. A prompt that contains all
//! of an earlier one, and is longer by more than that one's reply, is taken to quote the reply. A
//! client that drops part of a reply, such as its reasoning, usually fails that test.

use std::{collections::HashMap, num::NonZeroU32, time::Duration};

use super::conversation::{Conversation, Text};
use super::request::{Role, Segment};

/// A request as a trace describes it.
pub(super) struct HashedRequest<'a> {
    pub input_tokens: u32,
    pub output_tokens: u32,
    /// Equal ids mean equal text up to the end of their block.
    pub hash_ids: &'a [u64],
}

/// Finds the earlier prompt that has the longest start in common with a new one.
#[derive(Default)]
pub(super) struct PrefixIndex {
    /// By a block's position and id: the latest prompt that ends there, or else the first to have it.
    prompts: HashMap<(usize, u64), usize>,
}

impl PrefixIndex {
    /// Adds a prompt's whole blocks. Returns the best earlier prompt, and the blocks in common.
    pub fn insert(&mut self, prompt: usize, ids: &[u64]) -> Option<(usize, usize)> {
        let mut blocks = ids.iter().copied().enumerate().rev();
        let last = blocks.next()?;
        if let Some(earlier) = self.prompts.insert(last, prompt) {
            return Some((earlier, ids.len()));
        }
        for block in blocks {
            if let Some(&earlier) = self.prompts.get(&block) {
                return Some((earlier, block.0 + 1));
            }
            self.prompts.insert(block, prompt);
        }
        None
    }
}

pub(super) struct Importer {
    pub conversation: Conversation,
    block_size: NonZeroU32,
    index: PrefixIndex,
}

impl Importer {
    pub fn new(block_size: NonZeroU32) -> Self {
        Self {
            conversation: Conversation::default(),
            block_size,
            index: PrefixIndex::default(),
        }
    }

    /// Adds a turn and returns its index. A prompt that starts like no earlier one starts with
    /// `opening`.
    pub fn add_turn(
        &mut self,
        after: Option<usize>,
        pause: Duration,
        agent: u32,
        request: &HashedRequest,
        opening: &[Segment],
    ) -> usize {
        let whole_blocks = (request.input_tokens / self.block_size) as usize;
        let ids = &request.hash_ids[..whole_blocks.min(request.hash_ids.len())];
        let known = match self.index.insert(self.conversation.turns.len(), ids) {
            Some((earlier, blocks)) => self.common_start(earlier, blocks, request.input_tokens),
            None => opening.iter().fold(None, |start, &segment| {
                Some(self.conversation.append(start, Role::System, segment))
            }),
        };
        let conversation = &mut self.conversation;
        // Every prompt ends with something that the user says.
        let known = known.and_then(|text| conversation.truncate(text, request.input_tokens - 1));
        let new_tokens = request.input_tokens - known.map_or(0, |text| conversation.tokens(text));
        let prompt = conversation.append_new(known, Role::User, new_tokens);
        conversation.add_turn(after, pause, agent, prompt, request.output_tokens)
    }

    /// What a prompt of `tokens` repeats of an earlier turn, with which it has `blocks` in common.
    fn common_start(&mut self, earlier: usize, blocks: usize, tokens: u32) -> Option<Text> {
        let conversation = &mut self.conversation;
        let turn = conversation.turns[earlier];
        if blocks < (conversation.tokens(turn.prompt) / self.block_size) as usize {
            conversation.truncate(turn.prompt, blocks as u32 * self.block_size.get())
        } else if conversation.tokens(turn.answered) < tokens {
            Some(turn.answered)
        } else {
            Some(turn.prompt)
        }
    }
}
