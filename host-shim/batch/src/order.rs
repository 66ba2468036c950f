//! Orders a job's lines so that each shared prefix is prefilled once.
//!
//! Sorting the prompts' block hashes puts lines with a common prefix side by side, so that they run
//! while it is cached. But lines that arrive together would be spread over the idle replicas, and each
//! replica would prefill the prefix. So the first line of each group goes ahead of the others, which
//! then find the prefix on its replica. Groups go in waves, with about one for each replica.

use warmpath_core::model::Prompt;

/// A line starts a group if the next line reuses this many blocks that no earlier line has.
const MIN_SHARED_BLOCKS: usize = 4;

/// A prompt's block hashes. Half of each is enough to sort by, and takes half the memory.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Prefix(Box<[u32]>);

impl Prefix {
    pub fn of(prompt: &Prompt) -> Self {
        Self(prompt.blocks.iter().map(|it| it.hash as u32).collect())
    }

    fn shared_with(&self, other: &Self) -> usize {
        let pairs = self.0.iter().zip(&other.0);
        pairs.take_while(|(own, other)| own == other).count()
    }
}

/// The order in which to send `lines`, with `wave` groups under way at a time.
pub fn by_prefix<T: Copy>(mut lines: Vec<(Prefix, T)>, wave: usize) -> Vec<T> {
    lines.sort_by(|a, b| a.0.cmp(&b.0));
    let mut groups: Vec<Vec<T>> = Vec::new();
    let mut shared_before = 0;
    for (index, (prefix, line)) in lines.iter().enumerate() {
        let next = lines.get(index + 1);
        let shared_after = next.map_or(0, |(next, _)| prefix.shared_with(next));
        match groups.last_mut() {
            Some(group) if shared_after < shared_before + MIN_SHARED_BLOCKS => group.push(*line),
            _ => groups.push(vec![*line]),
        }
        shared_before = shared_after;
    }

    let mut order = Vec::with_capacity(lines.len());
    let mut previous: &[Vec<T>] = &[];
    for current in groups.chunks(wave).chain([&[][..]]) {
        order.extend(current.iter().map(|group| group[0]));
        // The groups take turns, so that all of their replicas have work.
        for turn in 1..previous.iter().map(Vec::len).max().unwrap_or_default() {
            order.extend(previous.iter().filter_map(|group| group.get(turn)));
        }
        previous = current;
    }
    order
}
