//! Adds SGLang's bootstrap fields to a body. Every other byte stays as it was sent.

use serde_json::{Value, json};

use super::json::{Kind, Reader};
use super::{BYTE_ORDER_MARK, Inspector, Result, Unreadable};

/// Starts the request ids that are made here. A body that comes back with one gets another.
const OWN_ID: &str = "warmpath-";

const MAX_BATCH: u64 = 1 << 16;

/// Where a decode engine fetches a prompt's cache.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bootstrap {
    /// The prefill engine's host.
    pub host: String,
    /// The port that it advertises.
    pub port: Option<u16>,
    /// Names the transfer. It leaves room below 2^63 for a batch.
    pub room: u64,
    /// The step between a batch's rooms. SGLang takes a room's remainder for the prefill's rank.
    pub ranks: u64,
}

/// A body for both legs.
#[derive(Debug)]
pub struct Spliced {
    /// The whole body.
    pub body: Vec<u8>,
    /// What aborts it in an engine, unless the client named each prompt of a batch.
    pub request_id: Option<String>,
}

impl Inspector {
    /// `body` with `bootstrap` in place of any that it has, and with a `rid` if it has none.
    pub fn splice(&mut self, body: &[u8], bootstrap: &Bootstrap) -> Result<Spliced> {
        let body = body.strip_prefix(BYTE_ORDER_MARK).unwrap_or(body);
        let json = &mut Reader::new(body, &mut self.page);
        if json.peek()? != Kind::Object {
            return Err(Unreadable::NotAnObject);
        }
        json.enter()?;
        let read = |json: &Reader| body.len() - json.unread();
        let between = |start, end| body.get(start..end).unwrap_or_default();
        let mut spliced = Vec::with_capacity(body.len() + 256);
        spliced.extend(between(0, read(json)));
        let (mut batch, mut client_id, mut is_empty) = (None, None, true);
        let mut start = read(json);
        while let Some(key) = json.next_key()? {
            let is_kept = match key.name {
                b"bootstrap_host" | b"bootstrap_port" | b"bootstrap_room" => {
                    json.skip().map(|()| false)?
                }
                b"prompt" | b"text" | b"input_ids" => prompts(json)
                    .map(|count| batch = batch.or(count))
                    .map(|()| true)?,
                b"rid" => {
                    let value = read(json);
                    json.skip()?;
                    let id: Value =
                        serde_json::from_slice(between(value, read(json))).unwrap_or_default();
                    let is_clients =
                        !id.is_null() && !id.as_str().is_some_and(|id| id.starts_with(OWN_ID));
                    client_id = is_clients.then_some(id).or(client_id);
                    is_clients
                }
                _ => json.skip().map(|()| true)?,
            };
            let member = between(start, read(json));
            start = read(json);
            if is_kept {
                // If those before it were dropped, so is its comma.
                let bare = member
                    .trim_ascii_start()
                    .strip_prefix(b",")
                    .filter(|_| is_empty);
                spliced.extend(bare.unwrap_or(member));
                is_empty = false;
            }
        }

        let each = |value: &dyn Fn(u64) -> Value| {
            batch.map_or_else(|| value(0), |count| (0..count).map(value).collect())
        };
        let own_id = client_id
            .is_none()
            .then(|| format!("{OWN_ID}{:016x}", bootstrap.room));
        let fields = [
            ("bootstrap_host", each(&|_| json!(bootstrap.host))),
            ("bootstrap_port", each(&|_| json!(bootstrap.port))),
            (
                "bootstrap_room",
                each(&|index| json!(bootstrap.room + index * bootstrap.ranks)),
            ),
        ];
        for (name, value) in fields
            .into_iter()
            .chain(own_id.as_ref().map(|id| ("rid", json!(id))))
        {
            let comma = if std::mem::take(&mut is_empty) {
                ""
            } else {
                ","
            };
            spliced.extend(format!("{comma}\"{name}\":{value}").bytes());
        }
        spliced.extend(between(start, body.len()));
        let request_id = own_id.or_else(|| Some(client_id?.as_str()?.into()));
        Ok(Spliced {
            body: spliced,
            request_id,
        })
    }
}

/// Consumes a value, and counts its prompts if it is a list of them.
fn prompts(json: &mut Reader) -> Result<Option<u64>> {
    if json.peek()? != Kind::Array {
        return json.skip().map(|()| None);
    }
    json.enter()?;
    let mut count = 0;
    while json.next_element()? {
        count += u64::from(json.peek()? != Kind::Number);
        json.skip()?;
    }
    // No engine takes a larger batch, and the fields must not outgrow the body many times over.
    Ok(Some(count).filter(|count| (1..=MAX_BATCH).contains(count)))
}
