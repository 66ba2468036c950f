//! `warmpath shim`

use anyhow::Result;

use super::{AdminArgs, StopSignals};
use crate::shim::{DEFAULT_LINK, LinkAddress, LinkSocket, Shim};

#[derive(clap::Args)]
pub struct Args {
    /// Where Envoy connects: a Unix socket, or HOST:PORT with a token in WARMPATH_LINK_TOKEN.
    #[arg(long, value_name = "ADDRESS", default_value = DEFAULT_LINK)]
    link: LinkAddress,
    #[command(flatten)]
    admin: AdminArgs,
}

pub async fn run(args: Args) -> Result<()> {
    let mut signals = StopSignals::new()?;
    let admin = args.admin.listen()?;
    let admin_address = admin.local_addr()?;
    let shim = Shim::start(LinkSocket::bind(&args.link)?, admin);
    shim.set_in_service(true);
    tracing::info!(
        "waiting for Envoy on {}; admin on http://{admin_address}",
        args.link
    );
    signals.next().await;
    Ok(())
}
