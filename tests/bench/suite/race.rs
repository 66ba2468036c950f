//! The routers take turns in front of real engines, beside what the simulator predicts for them.

use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde_json::Value;
use warmpath::read_profile;
use warmpath_fleet::engine::EngineConfig;
use warmpath_loadgen::{Length, ReplayOptions, Request, Shape, Workload, replay_each};
use warmpath_sim::{Router as Simulated, Simulation};

use super::figures::Figures;
use super::scenarios::warm_at;
use crate::routers::{Options, Router, SCRATCH};

/// The rest of a context is left for the chat template, and for a tokenizer that counts more.
const CONTEXT_SHARE: f64 = 0.8;
/// Requests that arrive this much faster overload a fleet that could just serve them.
const OVERLOAD: f64 = 20.0;

#[derive(clap::Args)]
pub struct Args {
    /// The URL of an engine with no API key and no other traffic. Give two or more that are alike.
    #[arg(long = "replica", value_name = "URL", required = true)]
    replicas: Vec<String>,
    /// The engines' profile, by its absolute path [default: calibrate them]
    #[arg(long)]
    profile: Option<PathBuf>,
    /// Warmpath is compared with these.
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "envoy-round-robin,sglang,vllm,smg"
    )]
    peers: Vec<Router>,
    /// The generated workloads.
    #[arg(long, value_delimiter = ',', default_value = "agents,system-prompts")]
    workloads: Vec<Shape>,
    /// The rate, as a share of what the replicas could sustain with one pooled cache.
    #[arg(long, default_value_t = 0.6)]
    load: f64,
    /// The requests for each replica in each run. The first quarter is a warm-up.
    #[arg(long, default_value_t = 400, value_parser = clap::value_parser!(u32).range(8..))]
    requests: u32,
}

pub async fn run(args: Args) -> Result<()> {
    ensure!(args.replicas.len() > 1, "give --replica at least twice");
    let routers = [&[Router::Warmpath], &args.peers[..]].concat();
    routers.iter().try_for_each(|router| router.install())?;
    let model = first_model(&args.replicas[0]).await?;
    let engine = match &args.profile {
        Some(path) => read_profile(path)?,
        None => calibrate(&args.replicas)?,
    };
    let simulation = Simulation::new(vec![engine; args.replicas.len()]);
    for shape in &args.workloads {
        let (workload, rate) = args.fit(*shape, &simulation)?;
        let requests = workload.requests();
        let tokens = requests.iter().map(|it| u64::from(it.prompt_tokens()));
        println!(
            "\n{}: {} requests at {rate:.2} a second, with a mean prompt of {} tokens\n",
            shape.to_possible_value().unwrap_or_default().get_name(),
            requests.len(),
            tokens.sum::<u64>() / requests.len() as u64
        );
        println!("| Router | First token, mean | p90 | End to end | Cached | Failed |");
        println!("|---|--:|--:|--:|--:|--:|");
        for router in &routers {
            let figures = args.measure(*router, &model, &workload).await?;
            print_row(router.name(), figures);
        }
        for (name, router) in [
            ("Warmpath, simulated", Simulated::warmpath("")?),
            (
                "Round robin, simulated",
                Simulated::warmpath("policy: round-robin")?,
            ),
        ] {
            let samples = simulation.run(&router, &workload)?.samples;
            print_row(name, Figures::of(&samples, warm_at(&workload)));
        }
    }
    Ok(())
}

impl Args {
    /// A workload that suits the engines' context and speed, and its rate.
    fn fit(&self, shape: Shape, simulation: &Simulation) -> Result<(Workload, f64)> {
        let length = Length::Requests(self.requests as usize * self.replicas.len());
        let engine = &simulation.engines[0];
        let context = CONTEXT_SHARE * f64::from(engine.max_model_len.min(engine.cache_tokens));
        let generate = |rate| {
            anyhow::Ok(shortened(
                &Workload::generate(shape, rate, length, 1)?,
                context,
            ))
        };
        // The rate sets the number of conversations, and that changes what the fleet sustains.
        let mut rate = self.replicas.len() as f64;
        for _ in 0..3 {
            let overload = generate(rate)?.at_speed(OVERLOAD)?;
            let samples = simulation.run(&Simulated::Pooled, &overload)?.samples;
            rate = self.load * Figures::of(&samples, warm_at(&overload)).sustained;
        }
        Ok((generate(rate)?, rate))
    }

    async fn measure(&self, router: Router, model: &str, workload: &Workload) -> Result<Figures> {
        let options = Options {
            model: Some(model),
            ..Options::default()
        };
        let running = router.start_with(options, &self.replicas, 1.0).await?;
        let mut options = ReplayOptions::new(&running.url);
        options.model = Some(model.into());
        let samples = replay_each(&with_new_text(workload), &options).await?;
        Ok(Figures::of(&samples, warm_at(workload)))
    }
}

/// Every prompt and reply shrinks by one factor, so that the longest request fits `context`.
fn shortened(workload: &Workload, context: f64) -> Workload {
    let length = |it: &Request| f64::from(it.prompt_tokens() + it.output_tokens);
    let longest = workload
        .requests()
        .iter()
        .map(length)
        .fold(context, f64::max);
    let shorten =
        |tokens: &mut u32| *tokens = (f64::from(*tokens) * context / longest).ceil() as u32;
    edited(workload, |request| {
        shorten(&mut request.output_tokens);
        let segments = request.messages.iter_mut().flat_map(|it| &mut it.segments);
        segments.for_each(|segment| shorten(&mut segment.tokens));
    })
}

/// The same lengths and sharing, so that no router profits from what an earlier one left cached.
fn with_new_text(workload: &Workload) -> Workload {
    let salt = fastrand::u64(..);
    edited(workload, |request| {
        let segments = request.messages.iter_mut().flat_map(|it| &mut it.segments);
        segments.for_each(|segment| segment.id ^= salt);
    })
}

fn edited(workload: &Workload, edit: impl FnMut(&mut Request)) -> Workload {
    let mut requests = workload.requests().to_vec();
    requests.iter_mut().for_each(edit);
    Workload::new(requests)
}

async fn first_model(url: &str) -> Result<String> {
    let client = reqwest::Client::builder().no_proxy().build()?;
    let reply = client
        .get(format!("{}/v1/models", url.trim_end_matches('/')))
        .send()
        .await?;
    let list: Value = reply.error_for_status()?.json().await?;
    let id = list["data"][0]["id"].as_str();
    Ok(id.with_context(|| format!("{url} lists no model"))?.into())
}

/// The first replica's profile. All are measured at once, since engines on one machine slow each other.
fn calibrate(replicas: &[String]) -> Result<EngineConfig> {
    let directory = tempfile::tempdir_in(SCRATCH)?;
    let path = |index: usize| directory.path().join(format!("{index}.yaml"));
    let start = |(index, url): (usize, &String)| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_warmpath"));
        command.args(["calibrate", url, "--out"]).arg(path(index));
        if index > 0 {
            command.stdout(Stdio::null());
        }
        command.spawn()
    };
    let children = replicas.iter().enumerate().map(start);
    let mut children = children.collect::<Result<Vec<_>, _>>()?;
    let ends = Vec::from_iter(children.iter_mut().map(Child::wait));
    for (end, url) in ends.into_iter().zip(replicas) {
        ensure!(end?.success(), "the calibration of {url} failed");
    }
    read_profile(&path(0))
}

fn print_row(name: &str, figures: Figures) {
    println!(
        "| {name} | {:.3} | {:.3} | {:.2} | {:.0}% | {} |",
        figures.first_token.mean,
        figures.first_token.p90,
        figures.end_to_end,
        100.0 * figures.hit_rate,
        figures.failed
    );
}
