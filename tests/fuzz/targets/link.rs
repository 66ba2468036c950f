//! Any messages on the link, between the steps of a script.

#![no_main]

use prost::Message;
use warmpath_core::model::messages::{Command, Task, ToFilter, ToFilterKind, ToShim, ToShimKind};
use warmpath_fuzz::{POOL, Proxy, Script};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let script = &mut Script(input);
    let mut proxy = Proxy::new(script.byte());
    while let Some(letter) = script.step() {
        match letter {
            b'D' => {
                if let Some(ToFilter { kind: Some(kind) }) = decode(script.bytes()) {
                    proxy.send_down(addressed(kind));
                }
            }
            // Filters 0 and 1 are the workers, and 2 exists only in its messages.
            b'U' => match (script.byte() % 3, decode(script.bytes())) {
                (filter, Some(ToShim { kind: Some(kind) })) => {
                    send_up(&mut proxy, filter.into(), kind)
                }
                _ => continue,
            },
            _ => proxy.step(letter, script),
        }
    }
    proxy.close();
});

/// What is understood of a message survives being passed on.
fn decode<M: Message + Default>(bytes: &[u8]) -> Option<M> {
    let message = M::decode(bytes).ok()?;
    let encoded = message.encode_to_vec();
    assert_eq!(M::decode(&*encoded).unwrap().encode_to_vec(), encoded);
    Some(message)
}

fn send_up(proxy: &mut Proxy, filter: usize, message: ToShimKind) {
    match message {
        ToShimKind::Hello(hello) => {
            for membership in hello.memberships {
                proxy.publish(membership);
            }
        }
        ToShimKind::Report(report) => proxy.send_up(filter, report),
    }
}

/// A message that names no pool is for the only one, so that most reach it.
fn addressed(mut message: ToFilterKind) -> ToFilterKind {
    let pool = match &mut message {
        ToFilterKind::Membership(message) => &mut message.pool,
        ToFilterKind::Readings(message) => &mut message.pool,
        ToFilterKind::QueueDecisions(message) => &mut message.pool,
        ToFilterKind::Allowances(message) => &mut message.pool,
        ToFilterKind::QuotaResponse(message) => &mut message.pool,
        ToFilterKind::CacheChanges(message) => &mut message.pool,
        ToFilterKind::Matches(message) => &mut message.pool,
        ToFilterKind::Command(Command {
            task: Some(Task::ApplyPeerActivity(news)),
            ..
        }) => &mut news.pool,
        _ => return message,
    };
    if pool.is_empty() {
        *pool = POOL.into();
    }
    message
}
