//! Remembers what runs of messages and tools came to, by a hash of their bytes as written.
//!
//! Each turn of a conversation repeats the last one byte for byte, and hashing is several times as fast
//! as reading. A run ends with the first element that brings it to [`RUN_BYTES`], so every turn is cut
//! in the same places.
//!
//! A run that is recognised is not read, and a forged one could hide a field from the guards. So the
//! hash is keyed, and is taken twice: one XXH3 can be made to collide once in 2^32 tries under any key.

use std::{array, mem};

use hashbrown::HashMap;
use siphasher::sip::SipHasher13;
use xxhash_rust::xxh3::xxh3_64_with_secret;

use super::json::{Reader, Result};
use super::section::Section;

const RUN_BYTES: usize = 8 << 10;
/// The memory of each of two generations. A run takes about a tenth of its length.
const GENERATION_BYTES: usize = 8 << 20;
const SECRET_WORDS: usize = 24;

type Fingerprint = [u64; 2];

/// The runs that one worker has read lately. It keeps none of their text.
pub struct Memo {
    secrets: [[u64; SECRET_WORDS]; 2],
    /// By the fingerprint of their first [`RUN_BYTES`]. A run that is used moves to the young ones.
    young: HashMap<(Fingerprint, List), Box<Run>>,
    old: HashMap<(Fingerprint, List), Box<Run>>,
    young_bytes: usize,
}

/// What a list holds.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum List {
    Tools,
    Messages,
}

struct Run {
    length: usize,
    /// Of all that follows the first [`RUN_BYTES`].
    tail: Fingerprint,
    section: Section,
}

impl Memo {
    pub fn new(key: &[u8; 16]) -> Self {
        let hasher = SipHasher13::new_with_key(key);
        let secret = |nth| array::from_fn(|word| hasher.hash(&[nth as u8, word as u8]));
        Self {
            secrets: array::from_fn(secret),
            young: HashMap::new(),
            old: HashMap::new(),
            young_bytes: 0,
        }
    }

    /// Consumes an array into `section`, with `read` for each element that is not in a known run.
    pub fn read_list(
        &mut self,
        json: &mut Reader,
        list: List,
        section: &mut Section,
        read: impl Fn(&mut Reader, &mut Section) -> Result<()>,
    ) -> Result<()> {
        // Runs that only start alike are hashed in vain, which must not add up to more than the body.
        let mut allowance = json.unread();
        json.enter()?;
        while json.next_element()? {
            let rest = json.position();
            // A prompt with no reply in it is seldom sent again.
            let is_repeated = list == List::Tools || section.has_replies();
            let Some(head) = rest.get(..RUN_BYTES).filter(|_| is_repeated) else {
                read(json, section)?;
                continue;
            };
            let key = (self.fingerprint(head), list);
            if let Some(length) = self.recall(key, rest, &mut allowance, section) {
                json.seek(rest.get(length..).unwrap_or_default());
                continue;
            }
            let mut run = Section::after_a_reply();
            let length = loop {
                read(json, &mut run)?;
                let length = rest.len() - json.unread();
                if length >= RUN_BYTES {
                    break length;
                } else if !json.next_element()? {
                    section.append(&run);
                    return Ok(());
                }
            };
            section.append(&run);
            // Any other value might go on in another body, as a number does.
            if let Some(tail) = rest.get(RUN_BYTES..length)
                && rest.get(length - 1) == Some(&b'}')
            {
                let tail = self.fingerprint(tail);
                self.keep(
                    key,
                    Box::new(Run {
                        length,
                        tail,
                        section: run,
                    }),
                );
            }
        }
        Ok(())
    }

    /// Appends the run that `rest` starts with to `section`, and returns its length.
    fn recall(
        &mut self,
        key: (Fingerprint, List),
        rest: &[u8],
        allowance: &mut usize,
        section: &mut Section,
    ) -> Option<usize> {
        if !self.young.contains_key(&key) {
            let run = self.old.remove(&key)?;
            self.keep(key, run);
        }
        let run = self.young.get(&key)?;
        let tail = rest.get(RUN_BYTES..run.length)?;
        let left = allowance.checked_sub(tail.len())?;
        if self.fingerprint(tail) != run.tail {
            *allowance = left;
            return None;
        }
        section.append(&run.section);
        Some(run.length)
    }

    fn keep(&mut self, key: (Fingerprint, List), run: Box<Run>) {
        if self.young_bytes > GENERATION_BYTES {
            (self.old, self.young_bytes) = (mem::take(&mut self.young), 0);
        }
        self.young_bytes += size_of::<Run>() + run.section.heap_bytes();
        self.young.insert(key, run);
    }

    fn fingerprint(&self, bytes: &[u8]) -> Fingerprint {
        let hash = |secret| xxh3_64_with_secret(bytes, bytemuck::bytes_of(secret));
        self.secrets.each_ref().map(hash)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::super::string::Page;
    use super::*;

    /// How many of `elements` had to be read.
    fn reads(memo: &mut Memo, elements: impl Iterator<Item = usize>) -> usize {
        let element = |number| format!(r#"{{"{number:01000}":0}}"#);
        let list = format!("[{}]", Vec::from_iter(elements.map(element)).join(","));
        let (page, count) = (&mut Page::default(), Cell::new(0));
        let read = |json: &mut Reader, _: &mut Section| {
            count.update(|count| count + 1);
            json.skip()
        };
        let json = &mut Reader::new(list.as_bytes(), page);
        memo.read_list(json, List::Tools, &mut Section::default(), read)
            .unwrap();
        count.get()
    }

    #[test]
    fn only_what_follows_the_last_whole_run_is_read_again() {
        let memo = &mut Memo::new(&[1; 16]);
        assert_eq!(reads(memo, 0..100), 100);
        // Nine elements make a run.
        assert_eq!(reads(memo, 0..102), 3);
        assert_eq!(reads(memo, (0..50).chain(1000..1010)), 15);
    }

    #[test]
    fn a_run_is_forgotten_unless_it_is_used_in_each_generation() {
        let memo = &mut Memo::new(&[1; 16]);
        reads(memo, 0..18);
        for generation in 1..=2 {
            memo.young_bytes = GENERATION_BYTES + 1;
            reads(memo, 100 * generation..100 * generation + 9);
            assert_eq!(reads(memo, 0..9), 0);
        }
        assert_eq!(reads(memo, 0..18), 9);
    }
}
