//! `warmpath shim`

use anyhow::Result;

use super::{AdminArgs, StopSignals};
use crate::shim::{DEFAULT_LINK, LinkAddress, LinkSocket, Locality, Shim};

#[derive(clap::Args)]
pub struct Args {
    /// Where Envoy connects: a Unix socket, or HOST:PORT with a token in WARMPATH_LINK_TOKEN.
    #[arg(long, value_name = "ADDRESS", default_value = DEFAULT_LINK)]
    link: LinkAddress,
    #[command(flatten)]
    admin: AdminArgs,
    #[command(flatten)]
    locality: Locality,
}

pub async fn run(args: Args) -> Result<()> {
    let mut signals = StopSignals::new()?;
    let admin = args.admin.listen()?;
    let admin_address = admin.local_addr()?;
    let socket = LinkSocket::bind(&args.link)?;
    let link = match &socket {
        LinkSocket::Tcp { listener, .. } => LinkAddress::Tcp(listener.local_addr()?),
        LinkSocket::Unix(_) => args.link,
    };
    let shim = Shim::start(socket, admin, args.locality);
    shim.set_in_service(true);
    tracing::info!("waiting for Envoy on {link}; admin on http://{admin_address}");
    signals.next().await;
    Ok(())
}
