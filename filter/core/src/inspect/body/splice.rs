//! Removes top-level fields from a body, and adds others. Every other byte stays as it was sent.

use serde_json::{Value, json};

use super::inspector::Inspector;
use super::json::{BYTE_ORDER_MARK, Kind, Reader, Result};
use super::steering::DROPPED;
use super::values::{lower_case, short_text};
use crate::model::{Api, Unreadable};

/// The prefix of generated request ids. All have the same length, so none is a prefix of another.
const OWN_ID: &str = "warmpath-";
/// SGLang's `/generate` reads this field, and not the header.
const RANK: &str = "routed_dp_rank";
/// Tells vLLM's connector where a prompt's cache comes from, or that another engine will fetch it.
const TRANSFER: &str = "kv_transfer_params";

/// The fields that would make a prefill's reply a stream, longer than one token, or large.
const NOT_FOR_PREFILL: [&str; 10] = [
    "stream",
    "stream_options",
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "min_tokens",
    "sampling_params",
    "store",
    "echo",
    "return_token_ids",
];

/// No engine takes a larger batch. The limit keeps the added fields from dwarfing the body.
const MAX_BATCH: u64 = 1 << 16;

/// Where a decode engine fetches a prompt's cache.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bootstrap {
    /// The prefill engine's host.
    pub host: String,
    /// The bootstrap port that the prefill engine advertises.
    pub port: Option<u16>,
    /// Identifies the transfer. It is far enough below 2^63 for a batch to count up from it.
    pub room: u64,
    /// The step between a batch's rooms. SGLang uses a room modulo this as the prefill's rank.
    pub ranks: u64,
}

/// The bodies of a request's two legs.
#[derive(Debug, PartialEq, Eq)]
pub struct Spliced {
    /// For the prefill engine.
    pub prefill: Vec<u8>,
    /// For the decode engine.
    pub decode: Vec<u8>,
    /// The id with which the prefill can be aborted, if the route takes one. Never a client's id.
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
                // If all earlier members were dropped, drop this member's comma too.
                let bare = member.trim_ascii_start().strip_prefix(b",");
                edited.extend(bare.filter(|_| is_empty).unwrap_or(member));
                is_empty = false;
            }
        }
        for (name, value) in add {
            let comma = if is_empty { "" } else { "," };
            edited.extend(format!("{comma}\"{name}\":{value}").bytes());
            is_empty = false;
        }
        edited.extend(between(start, body.len()));
        Ok(edited)
    }

    /// `body` without the [steering fields](super::Steering::dropped) that can safely be removed.
    pub fn without_hints(&mut self, body: &[u8]) -> Result<Vec<u8>> {
        self.edit(body, &DROPPED, &[])
    }

    /// `body` with `model` as its only model.
    pub fn with_model(&mut self, body: &[u8], model: &str) -> Result<Vec<u8>> {
        self.edit(body, &["model"], &[("model", json!(model))])
    }

    /// `body` for SGLang's `/generate`, naming `rank` or no rank.
    pub fn with_rank(&mut self, body: &[u8], rank: Option<u32>) -> Result<Vec<u8>> {
        let field = rank.map(|rank| (RANK, json!(rank)));
        self.edit(body, &[RANK], field.as_slice())
    }

    /// `body` with `params` as its only `kv_transfer_params`, or with none.
    pub fn with_transfer(&mut self, body: &[u8], params: Option<Value>) -> Result<Vec<u8>> {
        let field = params.map(|params| (TRANSFER, params));
        self.edit(body, &[TRANSFER], field.as_slice())
    }

    /// `body` for a vLLM that computes the prompt and one token, and keeps the blocks for another.
    pub fn for_prefill(&mut self, api: Api, body: &[u8]) -> Result<Vec<u8>> {
        let mut fields = match api {
            Api::Responses => vec![("max_output_tokens", json!(1)), ("store", json!(false))],
            Api::TokenIds => vec![("sampling_params", json!({"max_tokens": 1}))],
            _ => vec![("max_tokens", json!(1))],
        };
        let params = json!({"do_remote_decode": true, "do_remote_prefill": false});
        fields.push((TRANSFER, params));
        self.edit(body, &[&NOT_FOR_PREFILL[..], &[TRANSFER]].concat(), &fields)
    }

    /// `body` for each of SGLang's stages, with its bootstrap fields replaced by `bootstrap`.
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

        // SGLang aborts by prefix, but only if that exact id is live. So the first prompt gets it.
        let id = format!("{OWN_ID}{:016x}", bootstrap.room);
        let ids = each(&|index| match index {
            0 => json!(id),
            _ => json!(format!("{id}_{index}")),
        });
        prefill.extend(id_field.map(|name| (name, ids.clone())));
        // The client refers to a stored response by its id, so the decode engine chooses that id.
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

    /// The number of prompts if the body is a batch, and whether it has a `rid` that may be kept.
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
    let is_object = json.enter_object()?;
    is_object.then_some(json).ok_or(Unreadable::NotAnObject)
}

/// Whether a client's id is safe to keep. When a client leaves, the engine aborts every request
/// whose id starts with that client's id, so it must not overlap with the generated ids.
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
