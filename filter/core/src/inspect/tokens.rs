//! Counts the tokens of a whole reply, whether or not it reports them.

use std::collections::BTreeMap;

use super::reply::event::{Event, Parser, Usage};
use super::reply::lexer::Lexer;

/// The assumed size of a token, for text that does not arrive one token to an event.
pub const BYTES_PER_TOKEN: u64 = 4;
/// The most sequences whose counts are kept apart.
const MAX_SEQUENCES: u32 = 1 << 16;
/// In a stream of an unknown format, every event after this many counts as a token.
const OPENING_EVENTS: u64 = 4;

/// Reads a reply chunk by chunk, in constant memory.
#[derive(Default)]
pub struct TokenCounter {
    lexer: Lexer,
    parser: Parser,
    sums: Sums,
}

#[derive(Default)]
struct Sums {
    /// The reported usage, summed over all sequences.
    reported: Usage,
    /// Counts in a stream are cumulative, so only the greatest of each sequence counts.
    by_sequence: BTreeMap<u32, Usage>,
    /// Whether the last reported count covers all the output so far.
    is_current: bool,
    has_choices: bool,
    is_background: bool,
    events: u64,
    /// The fewest tokens that the events can hold.
    pieces: u64,
    text_bytes: u64,
}

impl TokenCounter {
    /// Takes the next bytes of the reply.
    pub fn read(&mut self, chunk: &[u8]) {
        self.lexer.read(chunk, |token| {
            if let Some(event) = self.parser.push(token) {
                self.sums.add(&event);
            }
        });
    }

    /// The usage so far: as reported, or with the output counted where no report covers it.
    pub fn so_far(&self) -> Usage {
        let sums = &self.sums;
        let unfinished = self.parser.unfinished().text_bytes();
        let counted = match sums.reported.output_tokens {
            Some(_) if sums.is_current && !sums.has_choices => 0,
            // Some engines report for each choice by itself.
            Some(_) if sums.is_current => sums.pieces,
            None if sums.pieces == 0 && unfinished == 0 && sums.reported == Usage::default() => {
                sums.events.saturating_sub(OPENING_EVENTS)
            }
            _ => estimate(sums.pieces, sums.text_bytes + unfinished),
        };
        let counted = counted.try_into().unwrap_or(u32::MAX);
        Usage {
            output_tokens: sums.reported.output_tokens.max(Some(counted)),
            ..sums.reported
        }
    }

    /// The usage of the finished reply. The output is unknown if the engine made more than was
    /// seen.
    pub fn at_end(&self, is_stream: bool) -> Usage {
        let sums = &self.sums;
        let is_unknown = match sums.is_background {
            true => !sums.is_current,
            false => sums.events == 0 && !is_stream,
        };
        let usage = self.so_far();
        Usage {
            output_tokens: usage.output_tokens.filter(|_| !is_unknown),
            ..usage
        }
    }
}

/// Engines usually send one token in each event. Much longer pieces hold several.
fn estimate(pieces: u64, text_bytes: u64) -> u64 {
    match text_bytes / BYTES_PER_TOKEN {
        by_length if by_length > 2 * pieces => by_length,
        _ => pieces,
    }
}

impl Sums {
    fn add(&mut self, event: &Event) {
        let (mut usage, text_bytes) = (event.usage(), event.text_bytes());
        // A token may have no text, as when it is a part of a character.
        let is_piece = text_bytes > 0 || (event.has_choice && !event.starts_or_ends);
        let pieces = event.token_ids.max(is_piece.into());
        self.events += 1;
        self.pieces += pieces;
        self.text_bytes += text_bytes;
        self.has_choices |= event.has_later_choice;
        self.is_background |= event.is_background;
        // An engine that sends text with a count of zero does not count tokens.
        self.is_current = match usage.output_tokens {
            Some(tokens) => tokens > 0 || self.pieces == 0 && !self.is_background,
            None => self.is_current && text_bytes == 0,
        };
        if usage == Usage::default() {
            return;
        }
        let mut alone = Usage::default();
        let known = match event.is_listed {
            true => &mut alone,
            false => {
                let sequence = event.sequence.unwrap_or(0).min(MAX_SEQUENCES);
                self.by_sequence.entry(sequence).or_default()
            }
        };
        let mut raise = |count: fn(&mut Usage) -> &mut Option<u32>| {
            let (sum, known) = (count(&mut self.reported), count(known));
            if let Some(new) = (*count(&mut usage)).max(*known) {
                let growth = new - known.replace(new).unwrap_or(0);
                *sum = Some(sum.unwrap_or(0).saturating_add(growth));
            }
        };
        raise(|usage| &mut usage.prompt_tokens);
        raise(|usage| &mut usage.cached_tokens);
        raise(|usage| &mut usage.output_tokens);
    }
}
