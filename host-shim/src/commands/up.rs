//! `warmpath up`

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Context, Result};
use tokio::time::sleep;

use super::flags::{AdminArgs, DEFAULT_LISTEN, DocumentArgs, ServingArgs};
use crate::batch::{ApiListener, BatchArgs, Batches};
use crate::proxy::{Launch, Proxy};
use crate::shim::Locality;
use crate::system::files::{WATCH_INTERVAL, Watch};
use crate::system::net;
use crate::system::signals::StopSignals;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    document: DocumentArgs,
    /// The address that clients send their requests to. Port 0 picks a free port, which the log
    /// names.
    #[arg(long, value_name = "HOST:PORT", default_value = DEFAULT_LISTEN, value_parser = net::parse_address)]
    listen: SocketAddr,
    #[command(flatten)]
    admin: AdminArgs,
    #[command(flatten)]
    locality: Locality,
    #[command(flatten)]
    serving: ServingArgs,
    #[command(flatten)]
    batch: BatchArgs,
}

pub async fn run(args: Args, module: &'static [u8]) -> Result<()> {
    let mut signals = StopSignals::new()?;
    let workers = args.serving.workers();
    let watch = Watch::from_now(args.document.files());
    let document = args.document.load()?;
    let launch = Launch {
        listen: args.listen,
        admin: args.admin.listen()?,
        workers,
        locality: args.locality,
        access_log: args.document.access_log.clone(),
        has_batch_api: args.batch.has_store(),
        module,
    };
    let mut proxy = tokio::select! {
        proxy = Proxy::start(document, launch) => proxy?,
        () = signals.next() => return Ok(()),
    };
    let (listen, admin) = (proxy.listen, proxy.admin);
    let api = proxy.batch_listener.take().map(ApiListener::Unix);
    let _batches = Batches::start(&args.batch, proxy.shim.handle(), &own_url(listen), api).await?;
    tracing::info!("listening on http://{listen}; admin on http://{admin}");
    serve(proxy, &args.document, watch, signals, &args.serving).await
}

/// The URL at which this process reaches a listener of its own.
fn own_url(mut address: SocketAddr) -> String {
    match address.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    format!("http://{address}")
}

/// Runs until a signal, then drains. A second signal stops at once.
pub(super) async fn serve(
    mut proxy: Proxy,
    document: &DocumentArgs,
    mut watch: Watch,
    mut signals: StopSignals,
    serving: &ServingArgs,
) -> Result<()> {
    loop {
        tokio::select! {
            cause = proxy.envoy.exited() => return Err(cause),
            () = signals.next() => break,
            () = sleep(WATCH_INTERVAL) => {
                if let Err(error) = apply_changes(&mut proxy, document, &mut watch) {
                    proxy.shim.set_config_problem(Some(format!("{error:#}")));
                }
            }
        }
    }
    proxy.shim.set_in_service(false);
    serving.drain(proxy.envoy.drain(), &mut signals).await;
    proxy.envoy.stop().await;
    Ok(())
}

fn apply_changes(proxy: &mut Proxy, document: &DocumentArgs, watch: &mut Watch) -> Result<()> {
    proxy.follow_live_settings()?;
    let mut reload = || {
        if let Some(changed) = watch.read_if_changed(|| document.load())? {
            if proxy.reconfigure(changed?)? {
                tracing::info!("the changed configuration was sent to Envoy");
            }
            proxy.shim.set_config_problem(None);
        }
        anyhow::Ok(())
    };
    reload().context("the last good configuration stays in use")
}
