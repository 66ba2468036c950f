//! Follows a DNS name, each of whose addresses is a replica, as with a headless Service.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use hickory_resolver::config::{LookupIpStrategy, NameServerConfig, ResolverConfig};
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::{Resolver, TokioResolver};
use serde_json::json;
use warmpath_control::discovery::Update;
use warmpath_core::config::Dns;

pub async fn follow(dns: &Dns, report: impl Fn(Update)) -> Result<()> {
    let resolver = resolver(dns.nameserver)?;
    let name = dns.url.host();
    let mut last = None;
    loop {
        resolver.clear_cache();
        let addresses: BTreeSet<IpAddr> = match resolver.lookup_ip(name).await {
            Ok(found) => found.iter().collect(),
            // A Service that is scaled to zero has no records. Any other failure keeps the last
            // list.
            Err(error) if error.is_no_records_found() => BTreeSet::new(),
            Err(error) => return Err(error).with_context(|| format!("cannot resolve {name}")),
        };
        if last.as_ref() != Some(&addresses) {
            let target = |ip: &IpAddr| {
                let address = SocketAddr::new(*ip, dns.url.port());
                match dns.url.is_tls() {
                    true => json!({"url": format!("https://{address}"), "server_name": name}),
                    false => json!(format!("http://{address}")),
                }
            };
            let problem = format!("{name} has no address");
            report(Update::Trouble(addresses.is_empty().then_some(problem)));
            report(Update::Targets(addresses.iter().map(target).collect()));
            last = Some(addresses);
        }
        tokio::time::sleep(dns.interval).await;
    }
}

fn resolver(nameserver: Option<SocketAddr>) -> Result<TokioResolver> {
    let mut builder = match nameserver {
        None => Resolver::builder_tokio().context("cannot read the system's DNS settings")?,
        Some(address) => {
            let mut server = NameServerConfig::udp_and_tcp(address.ip());
            for connection in &mut server.connections {
                connection.port = address.port();
            }
            let config = ResolverConfig::from_name_servers(vec![server]);
            Resolver::builder_with_config(config, TokioRuntimeProvider::default())
        }
    };
    // A replica with an address of each family must not count twice.
    builder.options_mut().ip_strategy = LookupIpStrategy::Ipv4thenIpv6;
    Ok(builder.build()?)
}
