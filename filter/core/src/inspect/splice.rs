//! Takes top-level fields out of a body, and adds others. Every other byte stays as it was sent.

use serde_json::{Value, json};

use super::json::{Kind, Reader};
use super::steering::DROPPED;
use super::values::short_text;
use super::{BYTE_ORDER_MARK, Inspector, Result, lower_case};
use crate::model::{Api, Unreadable};

/// Starts the request ids that are made here. All have one length, so none is a prefix of another.
const OWN_ID: &str = "warmpath-";
/// SGLang's `/generate` reads this field, and not the header.
const RANK: &str = "routed_dp_rank";

/// No engine takes a larger batch, and the fields must not outgrow the body many times over.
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

/// The bodies of a request's two legs.
#[derive(Debug, PartialEq, Eq)]
pub struct Spliced {
    /// For the prefill engine.
    pub prefill: Vec<u8>,
    /// For the decode engine.
    pub decode: Vec<u8>,
    /// The id that aborts the prefill, if its route takes one. It is never a client's.
    pub request_id: Option<String>,
}

impl Inspector {
    /// `body` without the fields named in `drop`, in any case, and with `add` at its end.
    pub fn edit(&mut self, body: &[u8], drop: &[&str], add: &[(&str, Value)]) -> Result<Vec<u8>> {
        let body = body.strip_prefix(BYTE_ORDER_MARK).unwrap_or(body);
        let json = &mut enter(Reader::new(body, &mut self.page))?;
        let read = |json: &Reader| body.len() - json.unread();
        let between = |start, end| body.get(start..end).unwrap_or_default();
        let mut edited = Vec::with_capacity(body.len() + 256);
        let (mut start, mut is_empty) = (read(json), true);
        edited.extend(between(0, start));
        while let Some(key) = json.next_key()? {
            let lowered = lower_case(key.name);
            let name = lowered.as_deref().unwrap_or(key.name);
            let is_dropped = drop.iter().any(|dropped| dropped.as_bytes() == name);
            json.skip()?;
            let member = between(start, read(json));
            start = read(json);
            if !is_dropped {
                // If those before it were dropped, so is its comma.
                let bare = member.trim_ascii_start().strip_prefix(b",");
                edited.extend(bare.filter(|_| is_empty).unwrap_or(member));
                is_empty = false;
            }
        }
        for (name, value) in add {
            let comma = if std::mem::take(&mut is_empty) {
                ""
            } else {
                ","
            };
            edited.extend(format!("{comma}\"{name}\":{value}").bytes());
        }
        edited.extend(between(start, body.len()));
        Ok(edited)
    }

    /// `body` without the [steering fields](super::Steering::dropped) that it can do without.
    pub fn without_hints(&mut self, body: &[u8]) -> Result<Vec<u8>> {
        self.edit(body, &DROPPED, &[])
    }

    /// A body for SGLang's `/generate` that names `rank`, or none.
    pub fn with_rank(&mut self, body: &[u8], rank: Option<u32>) -> Result<Vec<u8>> {
        let field = rank.map(|rank| (RANK, json!(rank)));
        self.edit(body, &[RANK], field.as_slice())
    }

    /// `body` for each of SGLang's stages, with `bootstrap` in place of any that it has.
    pub fn split(
        &mut self,
        api: Api,
        body: &[u8],
        bootstrap: &Bootstrap,
        [prefill_rank, decode_rank]: [Option<u32>; 2],
    ) -> Result<Spliced> {
        let id_field = match api {
            Api::Chat | Api::Completions | Api::Generate => Some("rid"),
            Api::Responses => Some("request_id"),
            _ => None,
        };
        let (batch, has_clients_id) = self.batch_and_id(api, body)?;
        let each = |value: &dyn Fn(u64) -> Value| {
            batch.map_or_else(|| value(0), |count| (0..count).map(value).collect())
        };
        let room = |index| json!(bootstrap.room + index * bootstrap.ranks);
        let mut prefill = vec![
            ("bootstrap_host", each(&|_| json!(bootstrap.host))),
            ("bootstrap_port", each(&|_| json!(bootstrap.port))),
            ("bootstrap_room", each(&room)),
        ];
        let mut decode = prefill.clone();

        // SGLang aborts by prefix, but only if the id itself is live. So a batch's first prompt has it.
        let id = format!("{OWN_ID}{:016x}", bootstrap.room);
        let ids = each(&|index| match index {
            0 => json!(id),
            _ => json!(format!("{id}_{index}")),
        });
        prefill.extend(id_field.map(|name| (name, ids.clone())));
        // A response's id is the client's handle on it, so the decode engine makes that.
        if id_field == Some("rid") && !has_clients_id {
            decode.push(("rid", ids));
        }
        if api == Api::Generate && prefill_rank.or(decode_rank).is_some() {
            prefill.push((RANK, json!(prefill_rank)));
            decode.push((RANK, json!(decode_rank)));
        }

        let mut replace = |fields: &[(&str, Value)]| {
            self.edit(
                body,
                &Vec::from_iter(fields.iter().map(|(name, _)| *name)),
                fields,
            )
        };
        Ok(Spliced {
            prefill: replace(&prefill)?,
            decode: replace(&decode)?,
            request_id: id_field.map(|_| id),
        })
    }

    /// The prompts in a body, if it is a batch, and whether it has a `rid` that the client may keep.
    fn batch_and_id(&mut self, api: Api, body: &[u8]) -> Result<(Option<u64>, bool)> {
        let body = body.strip_prefix(BYTE_ORDER_MARK).unwrap_or(body);
        let json = &mut enter(Reader::new(body, &mut self.page))?;
        let (mut batch, mut has_clients_id) = (None, false);
        while let Some(key) = json.next_key()? {
            match (api, key.name) {
                (Api::Completions, b"prompt") | (Api::Generate, b"text" | b"input_ids") => {
                    batch = prompts(json)?.or(batch);
                }
                (_, b"rid") => has_clients_id = is_clients_id(json)?,
                _ => json.skip()?,
            }
        }
        Ok((batch, has_clients_id))
    }
}

fn enter(mut json: Reader<'_>) -> Result<Reader<'_>> {
    if json.peek()? != Kind::Object {
        return Err(Unreadable::NotAnObject);
    }
    json.enter().map(|()| json)
}

/// An engine aborts a request whose client leaves, and with it all whose ids start with its id.
fn is_clients_id(json: &mut Reader) -> Result<bool> {
    let mut is_clients = json.peek()? != Kind::Null;
    super::values::each(json, |json| {
        let id = short_text(json)?.unwrap_or_default();
        is_clients &= !id.starts_with(OWN_ID) && !OWN_ID.starts_with(&id);
        Ok(())
    })?;
    Ok(is_clients)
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
    Ok(Some(count).filter(|count| (1..=MAX_BATCH).contains(count)))
}
