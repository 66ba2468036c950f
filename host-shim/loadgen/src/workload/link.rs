//! Finds the conversations among a trace's requests, by their hash ids.
//!
//! A request belongs to the conversation of the earlier one with which it shares the most, if it
//! repeats that whole prompt, or more than the conversation's first prompt. Any other request starts a
//! conversation, and what it shares with earlier ones is an opening, which links nothing.

use std::{collections::HashSet, num::NonZeroU32, time::Duration};

use super::conversation::Conversation;
use super::import::{HashedRequest, Importer, PrefixIndex};
use super::request::Segment;
use super::trace::TracedRequest;

/// A request with its whole blocks.
struct Prompt<'a> {
    traced: &'a TracedRequest,
    ids: Vec<u64>,
}

/// A turn of a conversation: the request, and the earlier turn that it follows.
struct Link {
    request: usize,
    after: Option<usize>,
}

/// `requests` are in order of arrival.
pub(super) fn conversations(
    requests: &[TracedRequest],
    block_size: NonZeroU32,
) -> Vec<Conversation> {
    let prompts = Vec::from_iter(requests.iter().map(|traced| {
        let blocks = traced
            .request
            .runs()
            .filter(|(_, tokens)| *tokens == block_size.get());
        let ids = blocks.map(|(id, _)| id).collect();
        Prompt { traced, ids }
    }));
    let mut index = PrefixIndex::default();
    let mut groups: Vec<Vec<Link>> = Vec::new();
    // Each request's conversation, and its turn in that.
    let mut places: Vec<(usize, usize)> = Vec::new();
    // The last block of each opening, by position and id.
    let mut openings = HashSet::new();
    for (request, prompt) in prompts.iter().enumerate() {
        let parent = index
            .insert(request, &prompt.ids)
            .and_then(|(earlier, blocks)| {
                let last_shared = (blocks - 1, prompt.ids[blocks - 1]);
                let (group, turn) = places[earlier];
                let first = &prompts[groups[group][0].request];
                if openings.contains(&last_shared) {
                    None
                } else if prompt.repeats(&prompts[earlier], blocks) {
                    Some((group, turn))
                } else if blocks > first.ids.len() {
                    // The client has gone back in its history, after the latest turn.
                    Some((group, groups[group].len() - 1))
                } else {
                    openings.insert(last_shared);
                    None
                }
            });
        let group = parent.map_or(groups.len(), |(group, _)| group);
        groups.resize_with(groups.len().max(group + 1), Vec::new);
        places.push((group, groups[group].len()));
        let after = parent.map(|(_, turn)| turn);
        groups[group].push(Link { request, after });
    }
    let conversation = |links: &Vec<Link>| {
        let ids = &prompts[links[0].request].ids;
        let shared = (0..ids.len()).rfind(|block| openings.contains(&(*block, ids[*block])));
        let tokens = block_size.get();
        let opening = ids[..shared.map_or(0, |last| last + 1)].iter();
        let opening = Vec::from_iter(opening.map(|&id| Segment { id, tokens }));
        import(links, &prompts, &opening, block_size)
    };
    groups.iter().map(conversation).collect()
}

impl Prompt<'_> {
    /// Whether this contains all of `earlier`, with which it shares `blocks`. The last block may
    /// differ, as a recording does not see exactly where a prompt ends.
    fn repeats(&self, earlier: &Self, blocks: usize) -> bool {
        let tokens = |prompt: &Self| prompt.traced.request.prompt_tokens();
        blocks + 1 >= earlier.ids.len() && tokens(self) >= tokens(earlier)
    }
}

fn import(
    links: &[Link],
    prompts: &[Prompt],
    opening: &[Segment],
    block_size: NonZeroU32,
) -> Conversation {
    let mut importer = Importer::new(block_size);
    let (mut followed, mut forks) = (HashSet::new(), 0);
    for link in links {
        let Prompt { traced, ids } = &prompts[link.request];
        let (mut pause, mut agent) = (Duration::ZERO, 0);
        if let Some(after) = link.after {
            let previous = prompts[links[after].request].traced;
            let gap = traced.request.arrival - previous.request.arrival;
            pause = gap.saturating_sub(previous.duration);
            agent = importer.conversation.turns[after].agent;
            if !followed.insert(after) {
                forks += 1;
                agent = forks;
            }
        }
        let request = HashedRequest {
            input_tokens: traced.request.prompt_tokens(),
            output_tokens: traced.request.output_tokens,
            hash_ids: ids,
        };
        importer.add_turn(link.after, pause, agent, &request, opening);
    }
    importer.conversation
}
