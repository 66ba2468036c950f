//! What the shim is told about long prompts, so that it knows which conversations each cache holds.

use prost::{Message, Oneof};

/// A long prompt, in enough hashes to tell which earlier prompt it continues.
#[derive(Clone, PartialEq, Message)]
pub struct Fingerprint {
    /// The hashes of the blocks at the [sampled depths](Self::depths). Each covers all earlier blocks.
    #[prost(fixed64, repeated, tag = "1")]
    pub samples: Vec<u64>,
    /// The hash of the whole prompt.
    #[prost(fixed64, tag = "2")]
    pub hash: u64,
    /// The prompt's length in blocks.
    #[prost(uint32, tag = "3")]
    pub blocks: u32,
    /// The prompt's length in tokens.
    #[prost(uint32, tag = "4")]
    pub tokens: u32,
    /// The hash of the session's and the agent's names, if the client sends them.
    #[prost(fixed64, optional, tag = "5")]
    pub session: Option<u64>,
}

impl Fingerprint {
    /// The sampled depths, in blocks. They lie a sixteenth apart, so 100,000 tokens take about 70.
    /// Peers compare their samples, so the depths must not change.
    pub fn depths() -> impl Iterator<Item = u32> {
        std::iter::successors(Some(4_u32), |depth| depth.checked_add((depth / 16).max(4)))
    }

    /// Whether this prompt starts with `earlier`, as far as the samples show.
    pub fn continues(&self, earlier: &Self) -> bool {
        let last = earlier.samples.len().checked_sub(1);
        last.is_some_and(|last| self.samples.get(last) == earlier.samples.get(last))
    }

    /// About how many leading tokens the two prompts have in common.
    pub fn common_tokens(&self, other: &Self) -> u32 {
        let pairs = self.samples.iter().zip(&other.samples);
        let common = pairs.take_while(|(own, other)| own == other);
        let (_, blocks) = common.zip(Self::depths()).last().unwrap_or(((&0, &0), 0));
        (u64::from(blocks) * u64::from(self.tokens) / u64::from(self.blocks.max(blocks).max(1)))
            as u32
    }
}

/// A conversation's turn has started or ended on a replica.
#[derive(Clone, PartialEq, Message)]
pub struct TurnEvent {
    /// The replica's slot.
    #[prost(uint32, tag = "1")]
    pub slot: u32,
    /// When the turn arrived at the proxy, or when it ended.
    #[prost(fixed64, tag = "2")]
    pub at_nanos: u64,
    /// `None` for a kind that this version does not know.
    #[prost(oneof = "TurnKind", tags = "3, 4")]
    pub kind: Option<TurnKind>,
}

/// What has happened to a turn.
#[derive(Clone, PartialEq, Oneof)]
pub enum TurnKind {
    /// The turn with this prompt was sent to the replica.
    #[prost(message, tag = "3")]
    Started(Fingerprint),
    /// The turn is over.
    #[prost(message, tag = "4")]
    Ended(TurnEnd),
}

/// How a turn ended.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct TurnEnd {
    /// The [hash](Fingerprint::hash) of its prompt.
    #[prost(fixed64, tag = "1")]
    pub hash: u64,
    /// The tokens of its reply, which the engine has cached too. `None` if its prompt was not
    /// prefilled.
    #[prost(uint32, optional, tag = "2")]
    pub output_tokens: Option<u32>,
}

/// What the shim knows of a cache that holds conversations.
#[derive(Clone, PartialEq, Message)]
pub struct CacheReading {
    /// The tokens that the cache can take without evicting a conversation that is expected back.
    #[prost(uint64, tag = "1")]
    pub room_tokens: u64,
    /// The conversations that are expected back, and that it has evicted in whole or in part.
    #[prost(message, repeated, tag = "2")]
    pub evicted: Vec<Eviction>,
    /// Whether the turns that were sent to the replica do not all fit in its cache at once.
    #[prost(bool, tag = "3")]
    pub is_overfull: bool,
}

/// A conversation that a cache no longer holds whole. The prefix index may not know: it ages a
/// prompt while that runs, whereas an engine pins it and evicts a younger one.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Eviction {
    /// The depth of the prompt's last sample, in blocks.
    #[prost(uint32, tag = "1")]
    pub depth: u32,
    /// That sample.
    #[prost(fixed64, tag = "2")]
    pub sample: u64,
    /// The leading tokens that are left.
    #[prost(uint32, tag = "3")]
    pub kept_tokens: u32,
}

/// The part of a ticket that asks for room in a replica's cache.
#[derive(Clone, PartialEq, Message)]
pub struct RoomRequest {
    /// The request's prompt.
    #[prost(message, required, tag = "1")]
    pub prompt: Fingerprint,
    /// The room that the prompt needs: all of it but a popular prefix.
    #[prost(uint32, tag = "2")]
    pub tokens: u32,
    /// When the filter will refuse the request.
    #[prost(fixed64, tag = "3")]
    pub deadline_nanos: u64,
    /// How long the operator lets the request wait. Its client may have set an earlier deadline,
    /// which must not get it served sooner.
    #[prost(uint64, tag = "4")]
    pub timeout_micros: u64,
}
