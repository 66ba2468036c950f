//! Shared data that is damaged between the steps of a script.

#![no_main]

use warmpath_fuzz::{Proxy, Script};

/// As integers and as floats, these are the words that arithmetic is most likely to trip over.
const WORDS: [u64; 8] = [
    0,
    1,
    u64::MAX,
    u64::MAX - 1,
    f64::INFINITY.to_bits(),
    f64::MAX.to_bits(),
    f64::MIN.to_bits(),
    (-1.0_f64).to_bits(),
];

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let script = &mut Script(input);
    let mut proxy = Proxy::new(script.byte());
    while let Some(letter) = script.step() {
        match letter {
            b'B' => proxy.corrupt(script, |value, script| {
                let at = offset(script, value.len() + 1);
                write(value, at, script.bytes());
            }),
            b'W' => proxy.corrupt(script, |value, script| {
                let at = 8 * offset(script, value.len() / 8 + 1);
                write(value, at, &script.pick(WORDS).unwrap_or(0).to_le_bytes());
            }),
            b'F' => proxy.corrupt(script, |value, script| {
                let at = 8 * offset(script, value.len() / 8 + 1);
                let word = script.pick(WORDS).unwrap_or(0).to_le_bytes();
                let words = value[at..].as_chunks_mut().0.iter_mut();
                words.take(script.byte().into()).for_each(|old| *old = word);
            }),
            b'C' => proxy.corrupt(script, |value, script| {
                value.truncate(offset(script, value.len() + 1));
            }),
            _ => proxy.step(letter, script),
        }
    }
    proxy.close();
});

fn offset(script: &mut Script<'_>, bound: usize) -> usize {
    usize::from(u16::from_le_bytes([script.byte(), script.byte()])) % bound
}

fn write(value: &mut Vec<u8>, at: usize, bytes: &[u8]) {
    let end = value.len().min(at + bytes.len());
    value.splice(at..end, bytes.iter().copied());
}
