//! Traces in the format of kv-cache-tester: one JSON document for each conversation.

use std::{num::NonZeroU32, time::Duration};

use serde::Deserialize;

use super::conversation::Conversation;
use super::import::{HashedRequest, Importer};
use super::request::{MAX_TOKENS, Segment};

/// A conversation, a subagent's conversation, or a request. The format nests them freely.
#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
struct Entry {
    block_size: Option<NonZeroU32>,
    tool_tokens: Option<f64>,
    system_tokens: Option<f64>,
    requests: Option<Vec<Entry>>,
    /// Seconds since the start of the conversation that lists this entry.
    t: Option<f64>,
    api_time: Option<f64>,
    think_time: Option<f64>,
    #[serde(rename = "in")]
    input: Option<f64>,
    #[serde(rename = "out")]
    output: Option<f64>,
    hash_ids: Option<Vec<u64>>,
}

/// Reads one conversation. Its hash ids mean nothing in any other.
pub(super) fn parse(text: &str) -> Result<Conversation, String> {
    let entry: Entry = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| format!("expected a conversation in JSON: {error}"))?;
    let block_size = entry.block_size.ok_or("`block_size` is missing")?;
    let mut reader = Reader {
        importer: Importer::new(block_size),
        block_size,
        agents: 0,
    };
    reader.read_agent(&entry, None, Duration::ZERO)?;
    Ok(reader.importer.conversation)
}

struct Reader {
    importer: Importer,
    block_size: NonZeroU32,
    agents: u32,
}

impl Reader {
    /// Adds the turns of an agent that starts `delay` after the end of the turn `after`.
    fn read_agent(
        &mut self,
        conversation: &Entry,
        mut after: Option<usize>,
        mut delay: Duration,
    ) -> Result<(), String> {
        let agent = self.agents;
        self.agents += 1;
        let tools = tokens("tool_tokens", conversation.tool_tokens.or(Some(0.0)), 0)?;
        let system = tokens("system_tokens", conversation.system_tokens.or(Some(0.0)), 0)?;
        // The format does not name tool sets, so those of one size are taken to be the same.
        let mut opening = Some(Segment {
            id: tools.into(),
            tokens: tools + system,
        });
        let mut answered_at = 0.0;
        let entries = conversation.requests.as_ref();
        for (index, entry) in entries.ok_or("`requests` is missing")?.iter().enumerate() {
            let in_entry = |cause| format!("requests[{index}]: {cause}");
            let starts_at = entry.t.unwrap_or(answered_at);
            if entry.requests.is_some() {
                let delay = delay.saturating_add(pause(starts_at - answered_at));
                self.read_agent(entry, after, delay).map_err(in_entry)?;
                continue;
            }
            let request = self.request(entry).map_err(in_entry)?;
            let think_time = entry.think_time.unwrap_or(starts_at - answered_at);
            let pause = std::mem::take(&mut delay).saturating_add(pause(think_time));
            // A later prompt that starts anew has other tools, of which the trace says nothing.
            let opening = opening.take().filter(|opening| opening.tokens > 0);
            let importer = &mut self.importer;
            after = Some(importer.add_turn(after, pause, agent, &request, opening.as_slice()));
            answered_at = starts_at + entry.api_time.unwrap_or(0.0);
        }
        Ok(())
    }

    fn request<'a>(&self, entry: &'a Entry) -> Result<HashedRequest<'a>, String> {
        let input_tokens = tokens("in", entry.input, 1)?;
        let hash_ids = entry.hash_ids.as_ref().ok_or("`hash_ids` is missing")?;
        let (ids, size) = (hash_ids.len(), self.block_size);
        if ids > input_tokens.div_ceil(size.get()) as usize {
            return Err(format!(
                "`hash_ids` has {ids} ids, which is too many for {input_tokens} tokens in blocks of {size}"
            ));
        }
        Ok(HashedRequest {
            input_tokens,
            // Servers reject a request for zero tokens.
            output_tokens: tokens("out", entry.output, 0)?.max(1),
            hash_ids,
        })
    }
}

fn tokens(key: &str, value: Option<f64>, least: u32) -> Result<u32, String> {
    let count = value.ok_or_else(|| format!("`{key}` is missing"))?;
    if (f64::from(least)..=f64::from(MAX_TOKENS)).contains(&count) && count.fract() == 0.0 {
        return Ok(count as u32);
    }
    Err(format!(
        "`{key}` is {count}; it must be a whole number from {least} to {MAX_TOKENS}"
    ))
}

/// Requests that overlap leave a negative pause, which is none.
fn pause(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX)
}
