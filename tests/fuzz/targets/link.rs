//! Any messages on the link, between the steps of a script.

#![no_main]

use prost::Message;
use warmpath_core::model::messages::{Command, Down, DownKind, Task, Up, UpKind};
use warmpath_fuzz::{POOL, Script, Site};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let script = &mut Script(input);
    let mut site = Site::new(script.byte());
    while let Some(letter) = script.step() {
        match letter {
            b'D' => {
                if let Some(Down { kind: Some(kind) }) = decode(script.bytes()) {
                    site.tell(addressed(kind));
                }
            }
            // Filters 0 and 1 are the workers, and 2 exists only in its messages.
            b'U' => match (script.byte() % 3, decode(script.bytes())) {
                (filter, Some(Up { kind: Some(kind) })) => hear(&mut site, filter.into(), kind),
                _ => continue,
            },
            _ => site.step(letter, script),
        }
    }
    site.close();
});

/// What is understood of a message survives being passed on.
fn decode<M: Message + Default>(bytes: &[u8]) -> Option<M> {
    let message = M::decode(bytes).ok()?;
    let encoded = message.encode_to_vec();
    assert_eq!(M::decode(&*encoded).unwrap().encode_to_vec(), encoded);
    Some(message)
}

fn hear(site: &mut Site, filter: u64, message: UpKind) {
    match message {
        UpKind::Hello(hello) => {
            for membership in hello.memberships {
                site.adopt(membership);
            }
        }
        UpKind::Report(report) => site.report(filter, report),
    }
}

/// A message that names no pool is for the only one, so that most reach it.
fn addressed(mut message: DownKind) -> DownKind {
    let pool = match &mut message {
        DownKind::Membership(message) => &mut message.pool,
        DownKind::Readings(message) => &mut message.pool,
        DownKind::Verdicts(message) => &mut message.pool,
        DownKind::Allowances(message) => &mut message.pool,
        DownKind::QuotaResponse(message) => &mut message.pool,
        DownKind::Caches(message) => &mut message.pool,
        DownKind::Matches(message) => &mut message.pool,
        DownKind::Command(Command {
            task: Some(Task::Follow(news)),
            ..
        }) => &mut news.pool,
        _ => return message,
    };
    if pool.is_empty() {
        *pool = POOL.into();
    }
    message
}
