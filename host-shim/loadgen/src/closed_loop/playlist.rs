//! The order in which conversations are replayed, and the turns of each that fit the context.

use rand::{SeedableRng, rngs::Xoshiro256PlusPlus, seq::SliceRandom};

use super::settings::ClosedLoop;
use crate::Error;
use crate::workload::Conversation;

/// A conversation without the turns that exceed the context, or follow one that does.
pub(super) struct Script {
    /// Its place in the set.
    pub conversation: usize,
    /// The turns that start it.
    pub first: Vec<usize>,
    /// For each turn, those that follow it.
    pub next: Vec<Vec<usize>>,
    /// The main agent's turns.
    main: Vec<usize>,
}

impl Script {
    fn new(index: usize, conversation: &Conversation, context: u32) -> Self {
        let mut script = Self {
            conversation: index,
            first: Vec::new(),
            next: vec![Vec::new(); conversation.turns.len()],
            main: Vec::new(),
        };
        let mut is_kept = vec![false; conversation.turns.len()];
        for (index, turn) in conversation.turns.iter().enumerate() {
            if !conversation.fits(turn, context) || turn.after.is_some_and(|it| !is_kept[it]) {
                continue;
            }
            is_kept[index] = true;
            match turn.after {
                Some(after) => script.next[after].push(index),
                None => script.first.push(index),
            }
            script.main.extend((turn.agent == 0).then_some(index));
        }
        script
    }
}

pub(super) struct Playlist {
    pub scripts: Vec<Script>,
    taken: usize,
}

impl Playlist {
    pub fn new(settings: &ClosedLoop) -> Result<Self, Error> {
        let context = settings.context;
        let conversations = settings.conversations.0.iter().enumerate();
        let scripts = conversations.map(|(index, it)| Script::new(index, it, context));
        let mut scripts = Vec::from_iter(scripts.filter(|script| !script.main.is_empty()));
        if scripts.is_empty() {
            return Err(Error::InvalidSetting(format!(
                "no conversation has a first turn that fits in a context of {context} tokens"
            )));
        }
        scripts.shuffle(&mut Xoshiro256PlusPlus::seed_from_u64(settings.seed));
        Ok(Self { scripts, taken: 0 })
    }

    /// A script and a turn for each user to start at. They are spread evenly over all turns, which
    /// is where a long run would find its users.
    pub fn starting_points(&self, users: usize) -> Vec<(usize, usize)> {
        let scripts = self.scripts.iter().enumerate();
        let turns = scripts.flat_map(|(index, it)| it.main.iter().map(move |turn| (index, *turn)));
        let turns = Vec::from_iter(turns);
        let point = |user: usize| turns[(2 * user + 1) * turns.len() / (2 * users)];
        (0..users).map(point).collect()
    }

    /// The next script, round and round.
    pub fn take(&mut self) -> usize {
        self.taken += 1;
        (self.taken - 1) % self.scripts.len()
    }
}
