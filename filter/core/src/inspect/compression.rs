//! Decompresses request bodies. They are forwarded uncompressed, so an engine reads exactly what
//! was checked.

use std::io::{self, Read};

use flate2::bufread::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{FrameDecoder, StreamingDecoder};

use crate::model::Refusal;

/// The largest window that RFC 9659 lets a client use.
const ZSTD_WINDOW: u64 = 8 << 20;
/// An error quotes at most this much of an unknown encoding's name.
const MAX_NAME_CHARS: usize = 64;

/// A supported content encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// RFC 1952.
    Gzip,
    /// RFC 1950, or the bare RFC 1951 that some clients send under the same name.
    Deflate,
    /// RFC 8878.
    Zstd,
}

impl Encoding {
    /// Parses a `content-encoding` header. `None` means that the body is not compressed.
    pub fn named(header: &[u8]) -> Result<Option<Self>, Refusal> {
        let header = String::from_utf8_lossy(header).to_ascii_lowercase();
        let names = header.split(',').map(str::trim);
        let mut names = names.filter(|name| !matches!(*name, "" | "identity"));
        match (names.next(), names.next()) {
            (None, _) => Ok(None),
            (Some("gzip" | "x-gzip"), None) => Ok(Some(Self::Gzip)),
            (Some("deflate"), None) => Ok(Some(Self::Deflate)),
            (Some("zstd"), None) => Ok(Some(Self::Zstd)),
            _ => Err(Refusal::UnsupportedEncoding(
                header.chars().take(MAX_NAME_CHARS).collect(),
            )),
        }
    }

    /// The decompressed body, if it is no longer than `limit`.
    pub fn inflate(self, body: &[u8], limit: usize) -> Result<Vec<u8>, Refusal> {
        let mut plain = Vec::new();
        let read = match self {
            _ if body.is_empty() => Ok(()),
            Self::Gzip => read_past(MultiGzDecoder::new(body), limit, &mut plain),
            Self::Deflate if has_zlib_header(body) => {
                read_past(ZlibDecoder::new(body), limit, &mut plain)
            }
            Self::Deflate => read_past(DeflateDecoder::new(body), limit, &mut plain),
            Self::Zstd => read_zstd_past(body, limit, &mut plain),
        };
        match read {
            _ if plain.len() > limit => Err(Refusal::BodyTooLarge { limit }),
            Ok(()) => Ok(plain),
            Err(cause) => Err(Refusal::InvalidEncoding {
                name: self.name(),
                cause: cause.to_string(),
            }),
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Deflate => "deflate",
            Self::Zstd => "zstd",
        }
    }
}

/// Reads to the end, or until `plain` is one byte over `limit`.
fn read_past(decoder: impl Read, limit: usize, plain: &mut Vec<u8>) -> io::Result<()> {
    let room = (limit + 1).saturating_sub(plain.len());
    decoder.take(room as u64).read_to_end(plain).map(drop)
}

fn has_zlib_header(body: &[u8]) -> bool {
    body.first_chunk().is_some_and(|&[method, flags]| {
        method & 0x0f == 8 && u16::from_be_bytes([method, flags]).is_multiple_of(31)
    })
}

/// A body may consist of several frames, some of them skippable.
fn read_zstd_past(mut body: &[u8], limit: usize, plain: &mut Vec<u8>) -> io::Result<()> {
    let mut frames = FrameDecoder::new();
    // A whole window is inflated before any of it can be counted.
    frames.set_max_window_size(ZSTD_WINDOW.max(limit as u64));
    while !body.is_empty() && plain.len() <= limit {
        match StreamingDecoder::new_with_decoder(&mut body, &mut frames) {
            Ok(frame) => read_past(frame, limit, plain)?,
            Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
                length,
                ..
            })) => {
                let rest = body.get(length as usize..);
                body = rest.ok_or(io::ErrorKind::UnexpectedEof)?;
                continue;
            }
            Err(cause) => return Err(io::Error::other(cause)),
        }
        let sum = frames.get_checksum_from_data();
        if sum.is_some() && sum != frames.get_calculated_checksum() {
            return Err(io::Error::other("the checksum is wrong"));
        }
    }
    Ok(())
}
