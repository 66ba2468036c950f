//! An engine's cache events. The input is a series of batches, each after one byte that says how
//! it arrives.

#![no_main]

// By path, since the whole shim is too slow to build with instrumentation.
#[path = "../../../host-shim/src/events/wire.rs"]
mod wire;

use std::collections::BTreeSet;
use std::time::Duration;

use rmp::Marker;
use rmpv::Value;
use serde::Deserialize;
use serde::de::IgnoredAny;
use warmpath_control::kv_events::Feed;
use warmpath_core::Time;

use self::wire::Event;

libfuzzer_sys::fuzz_target!(|input: &[u8]| run(input));

fn run(mut input: &[u8]) {
    let mut engine = Engine::new();
    while let Some(&how) = input.split_off_first() {
        let whole = input;
        let is_value =
            IgnoredAny::deserialize(&mut rmp_serde::Deserializer::new(&mut input)).is_ok();
        let payload = &whole[..whole.len() - if is_value { input.len() } else { 0 }];
        input = &whole[payload.len()..];

        if is_value && let Ok(tree) = rmpv::decode::read_value_with_max_depth(&mut { payload }, 64)
        {
            let mut widest = Vec::new();
            write_widest(&tree, &mut widest);
            let without_nan = |payload| {
                let batch = wire::decode(payload)?;
                Some((batch.timestamp.to_bits(), batch.events, batch.rank))
            };
            assert_eq!(without_nan(payload), without_nan(&widest));
        }
        engine.publish(how, payload);
    }
    engine.collect(Duration::from_secs(1 << 20));
    assert_eq!(engine.feed.next_due(), None);
}

/// The same value, with every integer and length in its longest form.
fn write_widest(value: &Value, out: &mut Vec<u8>) {
    let mut head = |marker: Marker, length: usize| {
        out.push(marker.to_u8());
        out.extend((length as u32).to_be_bytes());
    };
    match value {
        Value::Integer(number) => match number.as_i64() {
            Some(number) => rmp::encode::write_i64(out, number).unwrap(),
            None => rmp::encode::write_u64(out, number.as_u64().unwrap()).unwrap(),
        },
        Value::String(text) => {
            head(Marker::Str32, text.as_bytes().len());
            out.extend(text.as_bytes());
        }
        Value::Binary(bytes) => {
            head(Marker::Bin32, bytes.len());
            out.extend(bytes);
        }
        Value::Array(values) => {
            head(Marker::Array32, values.len());
            values.iter().for_each(|value| write_widest(value, out));
        }
        Value::Map(pairs) => {
            head(Marker::Map32, pairs.len());
            for (key, value) in pairs {
                write_widest(key, out);
                write_widest(value, out);
            }
        }
        scalar => rmpv::encode::write_value(out, scalar).unwrap(),
    }
}

/// A feed, and what it has been told.
struct Engine {
    feed: Feed,
    now: Time,
    tokens: BTreeSet<u32>,
    hashes: BTreeSet<u64>,
    watermarks: [Option<u64>; 3],
}

impl Engine {
    fn new() -> Self {
        let now = Time::after_origin(Duration::from_secs(1000));
        Self {
            feed: Feed::new(Some(0), now),
            now,
            tokens: BTreeSet::new(),
            hashes: BTreeSet::new(),
            watermarks: [None; 3],
        }
    }

    /// Two bits of `how` each give the sequence number, the way, and the pause that follows.
    fn publish(&mut self, how: u8, payload: &[u8]) {
        let events = wire::decode(payload).map(|batch| batch.events);
        for event in events.into_iter().flatten().flatten() {
            if let Event::Stored(store) = event {
                self.tokens.extend(&*store.tokens);
                self.hashes.extend(store.hashes);
            }
        }
        let choice = |shift: u8| usize::from(how >> shift & 3);
        let next = self.feed.next_sequence();
        let sequence = [next, next.saturating_add(2), next / 2, u64::MAX][choice(0)];
        match choice(2) {
            0 | 1
                if self
                    .feed
                    .try_apply(sequence, wire::decode(payload), self.now) => {}
            2 => self.feed.replay(sequence, wire::decode(payload), self.now),
            _ => self.feed.apply(sequence, wire::decode(payload), self.now),
        }
        let blocks = self.collect(Duration::from_millis([0, 1, 20, 6000][choice(4)]));

        if sequence < self.feed.next_sequence() {
            self.feed.apply(sequence, wire::decode(payload), self.now);
            let news = self.feed.take_update();
            assert_eq!((news.blocks, news.totals.duplicates), (blocks, 1));
        }
    }

    /// Returns the number of blocks.
    fn collect(&mut self, pause: Duration) -> usize {
        self.now = self.now + pause;
        for chain in self.feed.take_chains(self.now) {
            assert!(!chain.tokens.is_empty() && !chain.namespace.is_opaque);
            assert!(chain.tokens.iter().all(|token| self.tokens.contains(token)));
        }
        assert!(self.feed.next_due().is_none_or(|due| due > self.now));
        let news = self.feed.take_update();
        assert!(news.blocks <= self.hashes.len());
        let reported = news.watermarks;
        let watermarks = [Some(reported.gpu), reported.host, reported.disk];
        for (known, watermark) in self.watermarks.iter_mut().zip(watermarks) {
            assert!(watermark >= *known, "a watermark fell");
            *known = watermark;
        }
        news.blocks
    }
}
