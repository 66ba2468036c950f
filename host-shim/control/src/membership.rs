//! From a pool's replicas to the members that filters route to.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use hashbrown::HashSet;
use warmpath_core::Time;
use warmpath_core::config::{PoolConfig, ReplicaConfig, ReplicaUrl};
use warmpath_core::model::messages::{Member, Membership, Nearness};

use crate::deployment::Deployment;
use crate::models::Models;
use crate::replica::{Contact, is_unchecked, is_wildcard};
use crate::replicas::Replicas;

/// Where this proxy runs.
#[derive(Clone, Debug, Default)]
pub struct Locality {
    /// Its node.
    pub node: Option<String>,
    /// Its zone.
    pub zone: Option<String>,
}

impl Locality {
    fn nearness(&self, replica: &ReplicaConfig, pool: &PoolConfig) -> Nearness {
        if pool.prefer_local_node && self.node.is_some() && self.node == replica.node {
            Nearness::Node
        } else if pool.prefer_local_zone && self.zone.is_some() && self.zone == replica.zone {
            Nearness::Zone
        } else {
            Nearness::Far
        }
    }
}

/// An address for Envoy's cluster, with the URL by which the replica knows itself.
pub type Host = (SocketAddr, ReplicaUrl);

/// The pool's membership without its version, and the hosts that Envoy needs for it.
pub fn build(
    config: &PoolConfig,
    deployment: &Deployment,
    replicas: &Replicas,
    models: &Models,
    locality: &Locality,
    now: Time,
) -> (Membership, Vec<Host>) {
    let mut addresses = HashSet::new();
    let any_model_is_known = models.names().next().is_some();
    let members = replicas.iter().filter_map(|replica| {
        // Where replicas come and go, a request does better to wait for the next than to fail on this one.
        let is_gone = deployment.is_live() && matches!(replica.health.contact, Contact::Dead(_));
        let address = replica
            .address
            .filter(|_| !is_gone && replica.is_routable())?;
        // Envoy tells hosts apart by address alone.
        if !addresses.insert((address, replica.rank)) {
            tracing::warn!(
                "{} is skipped: another replica has the same address",
                replica.config.url
            );
            return None;
        }
        let mut member = replica.member(&config.models, any_model_is_known)?;
        // Without tenants, clients bring their own keys, and Envoy need not have the engines'.
        member.authorization.take_if(|_| config.tenants.is_none());
        member.set_nearness(locality.nearness(&replica.config, config));
        Some((member, (address, replica.config.origin())))
    });
    let (mut members, hosts): (Vec<_>, _) = members.unzip();
    offer_last_resorts(&mut members, replicas, config.hang_timeout, now);

    let aliases = models.safe_aliases(config, replicas);
    // A request for any name waits until a new replica has said what it serves.
    let are_all_polled = replicas.are_all_polled();
    for member in &mut members {
        member
            .aliases
            .retain(|alias| aliases.contains_key(alias) && (are_all_polled || !is_wildcard(alias)));
    }
    let dropped = models.dropped(aliases.keys().any(|alias| is_wildcard(alias)));
    let is_alias = |name: &String| aliases.contains_key(name) && !is_unchecked(name);
    let dropped_models = dropped.filter(|name| !is_alias(name)).cloned().collect();
    let served = members.iter().flat_map(|member| &member.models);
    let mut listed = BTreeSet::from_iter(served.chain(&config.models));
    if members.is_empty() {
        listed.extend(models.names());
    }
    let drain_deadlines = replicas.iter().filter_map(|replica| {
        let url = replica.is_drained.then(|| replica.config.url.to_string());
        let set = url.and_then(|url| deployment.deadlines.get(&url).copied());
        // On SIGTERM vLLM stops listening, and leaves its requests open with nothing running them.
        let dead =
            (replica.health.dead_since).map(|since| (since + config.hang_timeout).as_nanos());
        Some((replica.id.slot.into(), set.into_iter().chain(dead).min()?))
    });
    let membership = Membership {
        drain_deadlines: drain_deadlines.collect(),
        pool: config.name.clone(),
        version: 0,
        catalog: listed.into_iter().map(|id| models.card(id)).collect(),
        members,
        models: models.names().cloned().collect(),
        is_unavailable: !deployment.is_available(),
        adapters: models.adapters(),
        context_lengths: models.context_lengths(),
        accepts_unloaded_adapters: config.accept_unloaded_adapters,
        settings: deployment
            .settings()
            .map(ToString::to_string)
            .unwrap_or_default(),
        saved_state: deployment.saved_state(),
        aliases,
        dropped_models,
    };
    (membership, hosts)
}

/// A replica may be wrongly taken for frozen, and that must not stop a model for good. So after a
/// while it is offered the requests that no healthy replica could take.
fn offer_last_resorts(
    members: &mut [Member],
    replicas: &Replicas,
    hang_timeout: Duration,
    now: Time,
) {
    if !members.iter().any(|member| member.frozen) {
        return;
    }
    let healthy = members.iter().filter(|member| member.reachable);
    let covered = HashSet::<_>::from_iter(healthy.flat_map(roles));
    for member in members.iter_mut().filter(|member| member.frozen) {
        let hangs = replicas
            .get(member.slot)
            .map(|replica| &replica.health.hangs);
        member.frozen = !hangs.is_some_and(|hangs| hangs.is_last_resort(hang_timeout, now))
            || roles(member).all(|role| covered.contains(&role));
    }
}

/// Each of a member's models, or `None` for any model, with whether the member answers clients.
fn roles(member: &Member) -> impl Iterator<Item = (Option<String>, bool)> {
    let models = member.models.iter().cloned().map(Some);
    let any = member.serves_any_model.then_some(None);
    models.chain(any).map(|model| (model, member.decodes()))
}
