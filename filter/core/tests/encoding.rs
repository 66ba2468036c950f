//! Valid and invalid compressed bodies.

use std::io::Read;

use flate2::Compression;
use flate2::read::{DeflateEncoder, GzEncoder, ZlibEncoder};
use proptest::prelude::*;
use ruzstd::encoding::{CompressionLevel, compress_to_vec};
use warmpath_core::Refusal;
use warmpath_core::inspect::compression::Encoding;
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

const BODY: &[u8] = br#"{"model": "m", "prompt": "again and again and again and again"}"#;

fn all(mut encoder: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    encoder.read_to_end(&mut bytes).unwrap();
    bytes
}

fn compressed(body: &[u8]) -> [(Encoding, Vec<u8>); 4] {
    let level = Compression::fast();
    [
        (Encoding::Gzip, all(GzEncoder::new(body, level))),
        (
            Encoding::Zstd,
            compress_to_vec(body, CompressionLevel::Fastest),
        ),
        (Encoding::Deflate, all(ZlibEncoder::new(body, level))),
        (Encoding::Deflate, all(DeflateEncoder::new(body, level))),
    ]
}

/// A zstd frame with a window of 2^`window_log` bytes, and `blocks` runs of 128 KiB.
fn runs(window_log: u8, blocks: usize) -> Vec<u8> {
    let mut frame = vec![0x28, 0xb5, 0x2f, 0xfd, 0, (window_log - 10) << 3];
    for left in (0..blocks).rev() {
        frame.extend([2 | u8::from(left == 0), 0, 0x10, b'a']);
    }
    frame
}

#[test]
fn a_header_names_one_encoding_or_is_refused_by_name() {
    for (header, encoding) in [
        ("", None),
        ("Identity", None),
        ("GZIP", Some(Encoding::Gzip)),
        ("x-gzip", Some(Encoding::Gzip)),
        ("identity, zstd ", Some(Encoding::Zstd)),
        ("deflate", Some(Encoding::Deflate)),
    ] {
        assert_eq!(Encoding::named(header.as_bytes()), Ok(encoding));
    }
    for header in ["br", "gzip, gzip", "gzip,br"] {
        let refusal = Encoding::named(header.as_bytes()).unwrap_err();
        assert_eq!(refusal.status(), 415);
        assert!(refusal.to_string().contains(&format!("`{header}`")));
    }
}

#[test]
fn a_body_may_inflate_to_the_limit_and_no_further() {
    for (encoding, body) in compressed(BODY) {
        assert_eq!(encoding.inflate(&body, BODY.len()).unwrap(), BODY);
        let limit = BODY.len() - 1;
        let refusal = Refusal::BodyTooLarge { limit };
        assert_eq!(encoding.inflate(&body, limit), Err(refusal));
        assert_eq!(encoding.inflate(b"", limit).unwrap(), b"");
    }
}

#[test]
fn every_part_of_a_body_is_read_and_counted() {
    let skipped = [0x50, 0x2a, 0x4d, 0x18, 2, 0, 0, 0, 7, 7];
    let [(gzip, member), (zstd, frame), ..] = compressed(BODY);
    let frames = [&skipped, &*frame, &skipped, &frame].concat();
    for (encoding, body) in [(gzip, member.repeat(2)), (zstd, frames)] {
        assert_eq!(encoding.inflate(&body, 1000).unwrap(), BODY.repeat(2));
        let refusal = encoding.inflate(&body, BODY.len() + 1).unwrap_err();
        assert_eq!(refusal.status(), 413);
    }
}

#[test]
fn a_bomb_is_not_inflated_to_its_end() {
    // 12 GiB.
    let refusal = Encoding::Zstd.inflate(&runs(20, 100_000), 1 << 20);
    assert_eq!(refusal.unwrap_err().code(), "request_too_large");
    let refusal = Encoding::Zstd.inflate(&runs(27, 100_000), 1 << 20);
    assert_eq!(refusal.unwrap_err().code(), "invalid_encoding");
    let plain = Encoding::Zstd.inflate(&runs(23, 2), 1 << 20);
    assert_eq!(plain.unwrap().len(), 256 << 10);
}

#[test]
fn a_body_that_is_cut_damaged_or_plain_is_invalid() {
    for (case, (encoding, body)) in compressed(BODY).into_iter().enumerate() {
        let mut damaged = body.clone();
        *damaged.last_mut().unwrap() ^= 1;
        // Bare deflate has no checksum.
        let damaged = (case < 3).then_some(&*damaged);
        for body in [&body[..body.len() / 2], BODY].into_iter().chain(damaged) {
            let refusal = encoding.inflate(body, 1000).unwrap_err();
            assert_eq!(refusal.code(), "invalid_encoding", "{case}");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_damage_makes_a_decoder_panic_or_overrun(changes: [(usize, u8); 2]) {
        for (encoding, mut body) in compressed(&BODY.repeat(3)) {
            for (at, byte) in changes {
                let at = at % body.len();
                body[at] = byte;
            }
            prop_assert!(encoding.inflate(&body, 200).unwrap_or_default().len() <= 200);
        }
    }
}
