//! `warmpath picker`

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use tokio::time::sleep;

use super::flags::{AdminArgs, DocumentArgs, ServingArgs};
use crate::batch::{Batches, StandaloneBatchArgs};
use crate::picker::{Launch, Picker, Tls};
use crate::shim::Locality;
use crate::system::files::{WATCH_INTERVAL, Watch};
use crate::system::net;
use crate::system::signals::StopSignals;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    document: DocumentArgs,
    /// The address that the gateway's ext_proc filter calls.
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:9002", value_parser = net::parse_address)]
    listen: SocketAddr,
    /// The address of gRPC's health service, without TLS.
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:9003", value_parser = net::parse_address)]
    health_listen: SocketAddr,
    /// A PEM file with the picker's certificate and its chain, which is read again whenever it
    /// changes [default: a self-signed certificate]
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// A PEM file with the key of --tls-cert.
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Serve ext_proc without TLS.
    #[arg(long, conflicts_with = "tls_cert")]
    no_tls: bool,
    #[command(flatten)]
    admin: AdminArgs,
    #[command(flatten)]
    locality: Locality,
    #[command(flatten)]
    serving: ServingArgs,
    #[command(flatten)]
    batch: StandaloneBatchArgs,
}

impl Args {
    fn tls(&self) -> Result<Tls> {
        match self.tls_cert.as_ref().zip(self.tls_key.as_ref()) {
            Some((chain, key)) => Tls::read(chain, key),
            None => Tls::self_signed(),
        }
    }
}

pub async fn run(args: Args) -> Result<()> {
    ensure!(
        args.document.access_log.is_none(),
        "--access-log: the gateway keeps the log; set annotations.access_log to give it the fields"
    );
    let mut signals = StopSignals::new()?;
    let mut files = args.document.files();
    files.extend(args.tls_cert.iter().chain(&args.tls_key).cloned());
    let mut watch = Watch::from_now(files);
    let document = args.document.load()?;
    let launch = Launch {
        tls: (!args.no_tls).then(|| args.tls()).transpose()?,
        listener: net::listen(args.listen, "--listen")?,
        health: net::listen(args.health_listen, "--health-listen")?,
        admin: args.admin.listen()?,
        workers: args.serving.workers(),
        locality: args.locality.clone(),
    };
    let (listen, health) = (launch.listener.local_addr()?, launch.health.local_addr()?);
    let admin = launch.admin.local_addr()?;
    let mut picker = Picker::start(document, launch).await?;
    let _batches = Batches::start_standalone(&args.batch, picker.shim.handle()).await?;
    tracing::info!("picker on {listen}; health on {health}; admin on http://{admin}");
    loop {
        tokio::select! {
            cause = picker.failed() => return Err(cause),
            () = signals.next() => break,
            () = sleep(WATCH_INTERVAL) => {
                let applied = apply_changes(&picker, &args, &mut watch);
                if let Err(error) = applied.context("the last good configuration stays in use") {
                    picker.shim.set_config_problem(Some(format!("{error:#}")));
                }
            }
        }
    }
    args.serving.drain(picker.drain(), &mut signals).await;
    Ok(())
}

fn apply_changes(picker: &Picker, args: &Args, watch: &mut Watch) -> Result<()> {
    // A pipe cannot be read again.
    let is_watched = !args.document.files().is_empty();
    let read = || {
        let tls = args.tls_cert.is_some().then(|| args.tls());
        (tls, is_watched.then(|| args.document.load()))
    };
    let Some((tls, document)) = watch.read_if_changed(read)? else {
        return Ok(());
    };
    if let Some(tls) = tls {
        picker.set_tls(tls?);
    }
    if let Some(document) = document
        && picker.reconfigure(document?)?
    {
        tracing::info!("the changed configuration is in use");
    }
    picker.shim.set_config_problem(None);
    Ok(())
}
