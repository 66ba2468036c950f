//! The hot path piece by piece, natively and inside Envoy's V8.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::json;
use warmpath_core::shared::store::MemoryStore;
use warmpath_probe::{CASE_HEADER, Case, Traffic};

use crate::instant::{self, chat_body, prose};
use crate::routers::{MODEL, Router, Running};

#[derive(clap::Args)]
pub struct Args {
    /// Only this part.
    part: Option<Part>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    Inspection,
    Decisions,
}

pub async fn run(args: Args) -> Result<()> {
    let replicas = [instant::replica().await?];
    if args.part != Some(Part::Decisions) {
        inspection(&Router::Probe.start(&replicas, 1.0).await?).await?;
    }
    if args.part != Some(Part::Inspection) {
        decisions(&replicas).await?;
    }
    Ok(())
}

async fn inspection(envoy: &Running) -> Result<()> {
    let turns = Vec::from_iter((0..200).map(|_| json!({"role": "user", "content": prose(215)})));
    let ids = Vec::from_iter((0..8000_u32).map(|index| index.wrapping_mul(0x9E37_79B9) % 128_000));
    let sizes = [
        ("2 KB", 2 << 10),
        ("48 KB", 48 << 10),
        ("512 KB", 512 << 10),
        ("4 MB", 4 << 20),
        ("31 MB", 31 << 20),
    ];
    let mut cases = Vec::from(sizes.map(|(size, bytes)| {
        (
            format!("Prose, {size}"),
            Case::InspectChat,
            chat_body(bytes),
        )
    }));
    cases.extend([
        (
            "200 short messages".into(),
            Case::InspectChat,
            json!({"model": MODEL, "messages": turns}).to_string(),
        ),
        (
            "8,000 `\\u` escapes".into(),
            Case::InspectCompletion,
            format!(r#"{{"prompt": "{}"}}"#, r"\u65e5\u672c".repeat(4000)),
        ),
        (
            "8,000 token ids".into(),
            Case::InspectCompletion,
            json!({"prompt": ids}).to_string(),
        ),
    ]);
    println!("| Inspecting | Natively, µs | In V8, µs | In V8, ns a byte |\n|---|---|---|---|");
    for (name, case, body) in cases {
        let [native, v8] = both(envoy, case, &body).await?;
        println!(
            "| {name} | {native:.1} | {v8:.1} | {:.2} |",
            v8 * 1e3 / body.len() as f64
        );
    }
    Ok(())
}

async fn decisions(replicas: &[String]) -> Result<()> {
    println!(
        "| Prompts | Replicas | Blocks | Natively, µs | In V8, µs | Ratio in V8 | Envoy's growth, bytes a block |\n|---|---|---|---|---|---|---|"
    );
    for (prompts, system_blocks) in [("Distinct", 0), ("Shared system prompts", 16)] {
        let mut smallest = None;
        for (count, blocks) in [(8, 131_072), (1000, 10_000_000)] {
            // Shared data cannot be emptied.
            let envoy = Router::Probe.start(replicas, 1.0).await?;
            let before = envoy.resident_bytes()?;
            let [native, v8] = both(
                &envoy,
                Case::Decide(Traffic {
                    replicas: count,
                    blocks,
                    system_blocks,
                }),
                "{}",
            )
            .await?;
            let growth = envoy.resident_bytes()?.saturating_sub(before) as f64 / blocks as f64;
            println!(
                "| {prompts} | {count} | {blocks} | {native:.1} | {v8:.1} | {:.2} | {growth:.1} |",
                v8 / *smallest.get_or_insert(v8)
            );
        }
    }
    Ok(())
}

/// Microseconds natively, and in V8.
async fn both(envoy: &Running, case: Case, body: &str) -> Result<[f64; 2]> {
    let request = instant::client()?
        .post(&envoy.url)
        .header(CASE_HEADER, serde_json::to_string(&case)?);
    let v8: f64 = request
        .body(body.to_owned())
        .send()
        .await?
        .error_for_status()?
        .text()
        .await?
        .parse()?;
    Ok([
        case.measure(body.as_bytes(), MemoryStore::default(), clock),
        v8,
    ]
    .map(|nanos| nanos / 1e3))
}

fn clock() -> Duration {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    ORIGIN.elapsed()
}
