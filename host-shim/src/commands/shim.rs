//! `warmpath shim`

use anyhow::Result;

use super::flags::AdminArgs;
use crate::batch::{Batches, StandaloneBatchArgs};
use crate::shim::{LinkAddress, LinkSocket, Locality, Shim};
use crate::system::signals::StopSignals;

#[derive(clap::Args)]
pub struct Args {
    /// Where Envoy reaches the shim: the path of a Unix socket, or HOST:PORT. With HOST:PORT, Envoy
    /// and the shim both need the same token in WARMPATH_LINK_TOKEN [default: ./warmpath.sock]
    #[arg(long, value_name = "ADDRESS")]
    link: Option<LinkAddress>,
    #[command(flatten)]
    admin: AdminArgs,
    #[command(flatten)]
    locality: Locality,
    #[command(flatten)]
    batch: StandaloneBatchArgs,
}

pub async fn run(args: Args) -> Result<()> {
    let mut signals = StopSignals::new()?;
    let admin = args.admin.listen()?;
    let admin_address = admin.local_addr()?;
    let link = args.link.unwrap_or_default();
    let socket = LinkSocket::bind(&link)?;
    let link = match (&socket, link) {
        (LinkSocket::Tcp { listener, .. }, _) => LinkAddress::Tcp(listener.local_addr()?),
        (_, LinkAddress::Unix(path)) => LinkAddress::Unix(std::path::absolute(path)?),
        (_, link) => link,
    };
    let shim = Shim::start(Some(socket), admin, args.locality);
    shim.set_in_service(true);
    let _batches = Batches::start_standalone(&args.batch, shim.handle()).await?;
    tracing::info!("waiting for Envoy on {link}; admin on http://{admin_address}");
    signals.next().await;
    Ok(())
}
