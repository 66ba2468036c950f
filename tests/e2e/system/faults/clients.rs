//! Clients that behave, disconnect, upload slowly or stall, and a count of how their requests ended.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fmt;
use std::time::{Duration, Instant};

use fastrand::Rng;
use futures::{StreamExt, stream};
use serde_json::Value;
use tokio::time::{sleep, timeout};

use super::executions::{ID, LAST_CHUNK};
use crate::harness::{CHAT, Client, chat, text};

pub const QUEUE_TIMEOUT: Duration = Duration::from_secs(8);
/// A wait, the freezes of a replica or two, and a busy machine. A request that nothing ends would
/// stay for half an hour.
const HANG: Duration = Duration::from_secs(40);
const WHOLE: &str = "whole";

/// For each way that requests ended: how many did, and the longest time that one took.
#[derive(Default)]
pub struct Tally(RefCell<BTreeMap<String, (u64, Duration)>>);

impl Tally {
    pub fn whole(&self) -> u64 {
        self.0.borrow().get(WHOLE).map_or(0, |(count, _)| *count)
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ends = self.0.borrow();
        ends.iter().try_for_each(|(end, (count, longest))| {
            writeln!(f, "{count:8} {end}, in at most {longest:.1?}")
        })
    }
}

pub async fn keep_asking(
    client: &Client,
    (seed, user): (u64, u64),
    is_over: &Cell<bool>,
    tally: &Tally,
) {
    let mut rng = Rng::with_seed(seed << 16 | user);
    for turn in (0..).take_while(|_| !is_over.get()) {
        let mut body = chat(&text(rng.usize(..2000), rng.usize(10..1000)));
        body["stream"] = (rng.u8(..4) > 0).into();
        let pieces = Vec::from_iter(body.to_string().into_bytes().chunks(1024).map(Vec::from));
        let (manner, id) = (rng.u16(..1000), format!("{user}.{turn}"));
        let request = client.labelled_json(
            CHAT,
            match manner {
                0 => in_pieces(pieces, Duration::ZERO, true),
                1..50 => in_pieces(pieces, Duration::from_millis(rng.u64(..200)), false),
                _ => pieces.concat().into(),
            },
        );
        let answer = async {
            let response = request
                .header(ID, &id)
                .header("userid", user % 3)
                .send()
                .await
                .ok()?;
            Some((response.status().as_u16(), response.text().await.ok()?))
        };
        let patience = if manner >= 900 {
            Duration::from_millis(rng.u64(..300))
        } else {
            HANG
        };
        let began = Instant::now();
        let end = match timeout(patience, answer).await {
            Err(_) if patience == HANG => panic!("request {id} hangs"),
            Err(_) => "left by its client".into(),
            Ok(_) if manner == 0 => "ended while its client stalled".into(),
            Ok(Some((200, text))) if text.ends_with(LAST_CHUNK) => WHOLE.into(),
            Ok(Some((200, _)) | None) => "cut off".into(),
            Ok(Some((status, text))) => {
                let body: Value = serde_json::from_str(&text).unwrap_or_default();
                format!(
                    "{status} {}",
                    body["error"]["code"].as_str().unwrap_or("without a code")
                )
            }
        };
        {
            let mut ends = tally.0.borrow_mut();
            let (count, longest) = ends.entry(end).or_default();
            (*count, *longest) = (*count + 1, began.elapsed().max(*longest));
        }
        sleep(Duration::from_millis(rng.u64(10..50))).await;
    }
}

fn in_pieces(pieces: Vec<Vec<u8>>, pause: Duration, stalls: bool) -> reqwest::Body {
    let slow = stream::iter(pieces).then(move |piece| async move {
        sleep(pause).await;
        Ok::<_, Infallible>(piece)
    });
    reqwest::Body::wrap_stream(slow.chain(stream::pending().take(stalls.into())))
}
