//! `POST /v1/files`. The file goes to the store as it arrives.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::body::{Body, BodyDataStream};
use axum::{Extension, Json};
use bytes::Bytes;
use encoding_rs::{Decoder, Encoding, UTF_8};
use futures::{Stream, StreamExt, stream};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, StatusCode};
use multer::{Constraints, Field, Multipart, SizeLimit};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::caller::Caller;
use super::error::{Error, Result};
use super::files::ExpiresAfter;
use crate::catalog::MAX_UPLOAD_TIME;
use crate::records::{File, FileStatus, Name};
use crate::store::{self, Collection, Store};

/// OpenAI's limit.
const MAX_FILE_BYTES: u64 = 200 << 20;
/// The limit for a file's name, and for each other field.
const MAX_FIELD_BYTES: usize = 1024;
/// The most that may arrive outside the file, which the parser would hold in memory.
const MAX_UNPARSED_BYTES: usize = 2 << 20;
/// The parser reads a piece ahead at each step, and a form's other fields take a dozen steps.
const PIECE_BYTES: usize = 64 << 10;
const WRITE_BYTES: usize = 1 << 20;
const MAX_UPLOADS: usize = 64;
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// How long the rest of a refused upload is read. Most clients look for an answer only after it.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(30);

/// Limits the uploads that run at once.
#[derive(Clone)]
pub struct Slots(Arc<Semaphore>);

impl Default for Slots {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(MAX_UPLOADS)))
    }
}

pub async fn create(
    caller: Caller,
    Extension(slots): Extension<Slots>,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<File>> {
    // A task of its own cleans up even if the client hangs up.
    let upload = tokio::spawn(async move {
        let (name, mut body) = (caller.new_name(File::ID_PREFIX), body.into_data_stream());
        let receive = receive(&caller, &slots, &name, &headers, &mut body);
        let received = timeout(MAX_UPLOAD_TIME, receive).await;
        let received = received.unwrap_or_else(|_| Err(too_slow()));
        if received.is_err() {
            // What this fails to remove is left to the sweep.
            for collection in [Collection::Files, Collection::Contents] {
                let _ = caller.catalog.store.remove(collection, name.as_str()).await;
            }
            let discard = async { while let Some(Ok(_)) = body.next().await {} };
            let _ = timeout(DISCARD_TIMEOUT, discard).await;
        }
        received
    });
    let ended = upload.await;
    ended
        .map_err(|_| Error::unavailable("The proxy is stopping."))?
        .map(Json)
}

async fn receive(
    caller: &Caller,
    slots: &Slots,
    name: &Name,
    headers: &HeaderMap,
    body: &mut BodyDataStream,
) -> Result<File> {
    let content_type = headers.get(CONTENT_TYPE).and_then(|it| it.to_str().ok());
    let boundary = multer::parse_boundary(content_type.unwrap_or_default())?;
    caller.authenticate().await?;
    let _slot = slots.0.try_acquire().map_err(|_| {
        let message = format!("{MAX_UPLOADS} uploads are already running.");
        Error::new(StatusCode::TOO_MANY_REQUESTS, "too_many_uploads", message)
    })?;
    let unparsed = AtomicUsize::new(0);
    let sizes = SizeLimit::new().per_field(MAX_FIELD_BYTES as u64);
    let limits = Constraints::new().size_limit(sizes.for_field("file", MAX_FILE_BYTES));
    let mut form = Multipart::with_constraints(paced(body, &unparsed), boundary, limits);

    let (mut stored, mut purpose, mut expiry) = (None, String::new(), None::<ExpiresAfter>);
    while let Some(field) = form.next_field().await? {
        match field.name().unwrap_or_default() {
            "file" if stored.is_some() => return Err(Error::invalid("file", "must be given once")),
            "file" => {
                let filename = field.file_name().unwrap_or("input.jsonl").to_owned();
                if filename.len() > MAX_FIELD_BYTES {
                    let rule = format!("must have a name of up to {MAX_FIELD_BYTES} bytes");
                    return Err(Error::invalid("file", &rule));
                }
                let bytes = store_field(&*caller.catalog.store, name, field, &unparsed).await?;
                stored = Some((filename, bytes));
            }
            "purpose" => purpose = field.text().await?,
            "expires_after[anchor]" => expiry.get_or_insert_default().anchor = field.text().await?,
            "expires_after[seconds]" => {
                expiry.get_or_insert_default().seconds = field.text().await?.parse().unwrap_or(0);
            }
            _ => {}
        }
    }
    let (filename, bytes) = stored.ok_or_else(|| Error::invalid("file", "is required"))?;
    if purpose != "batch" {
        return Err(Error::invalid("purpose", "must be `batch`"));
    }
    let now = caller.catalog.now();
    let file = File {
        id: name.id().into(),
        bytes,
        created_at: now,
        expires_at: now + ExpiresAfter::lifetime(expiry, "expires_after")?,
        filename,
        purpose,
        status: FileStatus::Processed,
    };
    caller.catalog.insert(name, &file).await?;
    Ok(file)
}

/// The body, in a form that bounds the parser's memory. The parser takes in all that is ready, and
/// keeps it until it finds what it looks for.
fn paced<'a>(
    body: &'a mut BodyDataStream,
    unparsed: &'a AtomicUsize,
) -> impl Stream<Item = std::result::Result<Bytes, Broken>> + Send + 'a {
    stream::try_unfold((body, Bytes::new()), move |(body, mut rest)| async move {
        tokio::task::yield_now().await;
        if rest.is_empty() {
            let chunk = timeout(IDLE_TIMEOUT, body.next()).await;
            let Some(chunk) = chunk.or(Err(Broken::Idle))? else {
                return Ok(None);
            };
            rest = chunk.or(Err(Broken::Malformed))?;
        }
        let piece = rest.split_to(rest.len().min(PIECE_BYTES));
        match unparsed.fetch_add(piece.len(), Ordering::Relaxed) > MAX_UNPARSED_BYTES {
            true => Err(Broken::Malformed),
            false => Ok(Some((piece, (body, rest)))),
        }
    })
}

#[derive(Debug, thiserror::Error)]
enum Broken {
    #[error("the body has stopped arriving")]
    Idle,
    #[error("the body is cut short, or holds too much besides the file")]
    Malformed,
}

/// Returns the stored length.
async fn store_field(
    store: &dyn Store,
    name: &Name,
    mut field: Field<'_>,
    unparsed: &AtomicUsize,
) -> Result<u64> {
    let (mut offset, mut utf16, mut is_last) = (0, None, false);
    while !is_last {
        let mut part = Vec::new();
        while part.len() < WRITE_BYTES && !is_last {
            let chunk = field.chunk().await?;
            unparsed.store(0, Ordering::Relaxed);
            is_last = chunk.is_none();
            part.extend_from_slice(&chunk.unwrap_or_default());
        }
        // Windows PowerShell saves text as UTF-16. Jobs read lines by offset, so it is stored as UTF-8.
        if offset == 0 {
            let encoding = Encoding::for_bom(&part).filter(|(found, _)| *found != UTF_8);
            utf16 = encoding.map(|(found, _)| found.new_decoder());
        }
        if let Some(decoder) = &mut utf16 {
            part = decode(decoder, &part, is_last);
        }
        let length = part.len() as u64;
        if offset + length > MAX_FILE_BYTES {
            return Err(too_large());
        }
        if store.room().await? <= length {
            return Err(store::Error::Full.into());
        }
        store
            .append(name.as_str(), offset, part.into(), None)
            .await?;
        offset += length;
    }
    Ok(offset)
}

fn decode(decoder: &mut Decoder, bytes: &[u8], is_last: bool) -> Vec<u8> {
    let room = decoder.max_utf8_buffer_length(bytes.len());
    let mut text = String::with_capacity(room.unwrap_or_default());
    let _ = decoder.decode_to_string(bytes, &mut text, is_last);
    text.into()
}

fn too_large() -> Error {
    let message = format!(
        "A file may have up to {} MB. Split it.",
        MAX_FILE_BYTES >> 20
    );
    Error::new(StatusCode::PAYLOAD_TOO_LARGE, "file_too_large", message)
}

fn too_slow() -> Error {
    let message = "The file arrives too slowly.";
    Error::new(StatusCode::REQUEST_TIMEOUT, "upload_timeout", message)
}

impl From<multer::Error> for Error {
    fn from(error: multer::Error) -> Self {
        use multer::Error::{FieldSizeExceeded, StreamReadFailed};
        match error {
            FieldSizeExceeded {
                limit: MAX_FILE_BYTES,
                ..
            } => too_large(),
            StreamReadFailed(cause) if matches!(cause.downcast_ref(), Some(Broken::Idle)) => {
                too_slow()
            }
            error => Self::malformed(format!(
                "Send a multipart form with `purpose` and `file`: {error}."
            )),
        }
    }
}
