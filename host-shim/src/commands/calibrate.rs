//! `warmpath calibrate`: measures a real engine, and writes the profile that imitates it.

mod remote;

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use tokio::task::block_in_place;
use warmpath_core::config::ReplicaUrl;
use warmpath_fleet::engine::EngineConfig;
use warmpath_sim::{Check, EngineLimits, calibrate};

use self::remote::Remote;
use super::profile;
use super::terminal::{Page, seconds};

/// A simulated mean first token that is further than this from the real one gets a warning.
const TOLERANCE: f64 = 0.15;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    /// The URL of one engine that has no other traffic, such as http://gpu-1:8000. The key in
    /// WARMPATH_API_KEY is sent to it, if that is set.
    url: ReplicaUrl,
    /// The file to write the profile to. It must not exist yet.
    #[arg(long, value_name = "FILE", default_value = "profile.yaml")]
    out: PathBuf,
    /// About how long to measure, from 1s to 1h. More time allows longer prompts and larger batches.
    #[arg(long, value_name = "DURATION", default_value = "3m", value_parser = parse_time)]
    duration: Duration,
    /// Give up if a request has not ended after this long, from 1s to 1h [default: a minute more than --duration]
    #[arg(long, value_name = "DURATION", value_parser = parse_time)]
    timeout: Option<Duration>,
    /// The model to measure [default: the first that the engine lists at /v1/models]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// Tokens that the engine's KV cache holds [default: what its metrics say]
    #[arg(long, value_name = "N")]
    cache_tokens: Option<u32>,
    /// The most tokens in a prompt and its output together [default: what /v1/models says]
    #[arg(long, value_name = "N")]
    max_model_len: Option<u32>,
    /// The most requests that the engine runs at once [default: what the measurements show]
    #[arg(long, value_name = "N")]
    max_num_seqs: Option<NonZeroU32>,
    /// The most tokens in one of the engine's steps [default: what the measurements show]
    #[arg(long, value_name = "N")]
    max_num_batched_tokens: Option<NonZeroU32>,
}

fn parse_time(text: &str) -> Result<Duration> {
    let time = humantime::parse_duration(text)?;
    let allowed = Duration::from_secs(1)..=Duration::from_secs(3600);
    ensure!(allowed.contains(&time), "it must be from 1s to 1h");
    Ok(time)
}

pub async fn run(args: Args) -> Result<()> {
    // A measurement must not be lost at its end, nor an interrupted one leave a file.
    create(&args.out)?;
    fs::remove_file(&args.out)?;
    let timeout = (args.timeout).unwrap_or(args.duration + Duration::from_secs(60));
    let mut remote = Remote::connect(&args.url, args.model.clone(), timeout).await?;
    let limits = args.limits(&remote)?;
    let (model, duration) = (
        remote.model.clone(),
        humantime::format_duration(args.duration),
    );
    eprintln!("Measuring {model:?} at {} for about {duration}.", args.url);

    let seed = getrandom::u64()?;
    let found = block_in_place(|| calibrate(&mut remote, limits, args.duration, seed))?;
    let settings = profile::render(&found.engine);
    let notes = found.notes.iter().map(|note| format!("# Note: {note}.\n"));
    let text = format!(
        "# {model:?}, measured by `warmpath calibrate`.\n{}{settings}",
        String::from_iter(notes)
    );
    // The profile is printed too, in case the file cannot be written after all.
    let printed = summary(&settings, &found.check).print();
    create(&args.out)?.write_all(text.as_bytes())?;

    (found.notes.iter()).for_each(|note| eprintln!("note: {note}"));
    let [real, simulated] = found.check.first_token.map(|it| it.mean);
    if (simulated - real).abs() > TOLERANCE * real {
        eprintln!(
            "warning: the simulated mean first token is more than {:.0}% off; \
             keep other work off the engine's machine, or raise --duration",
            100.0 * TOLERANCE
        );
    }
    eprintln!("Wrote {}.", args.out.display());
    printed
}

fn create(path: &Path) -> Result<File> {
    File::create_new(path).map_err(|error| match (error.kind(), path.display()) {
        (ErrorKind::AlreadyExists, name) => {
            anyhow!("{name} already exists; remove it, or choose another --out")
        }
        (_, name) => anyhow!("cannot create {name}: {error}"),
    })
}

impl Args {
    fn limits(&self, remote: &Remote) -> Result<EngineLimits> {
        let max_model_len = self.max_model_len.or(remote.max_model_len);
        let cache_tokens = self.cache_tokens.or(remote.cache_tokens);
        Ok(EngineLimits {
            block_size: (remote.block_size).unwrap_or(EngineConfig::default().block_size),
            cache_tokens: cache_tokens.context(
                "the engine's metrics do not give the size of its KV cache; give --cache-tokens",
            )?,
            max_model_len: max_model_len
                .context("/v1/models does not give the model's context; give --max-model-len")?,
            max_num_seqs: self.max_num_seqs.map(NonZeroU32::get),
            max_num_batched_tokens: self.max_num_batched_tokens.map(NonZeroU32::get),
        })
    }
}

fn summary(settings: &str, check: &Check) -> Page {
    let mut page = Page::default();
    settings.lines().for_each(|line| page.line(line));
    page.line("");
    page.line(format!(
        "Checked on {} other requests, at {:.2} a second:",
        check.requests, check.rate
    ));
    page.row(["", "Real", "Simulated", "Difference"]);
    for (label, [real, simulated]) in [
        ("First token, mean", check.first_token.map(|it| it.mean)),
        ("First token, p90", check.first_token.map(|it| it.p90)),
        ("End to end, mean", check.end_to_end.map(|it| it.mean)),
    ] {
        let difference = format!("{:+.1}%", 100.0 * (simulated / real - 1.0));
        page.row([label, &seconds(real), &seconds(simulated), &difference]);
    }
    page
}
