//! Which pool a request belongs to, and what that means for how the request is read.

use std::cmp::Reverse;
use std::ops::{Index, IndexMut};
use std::rc::Rc;

use super::aliases::{Aliases, Rule};
use super::pool::Pool;
use crate::config::Config;
use crate::inspect::Engines;
use crate::model::messages::Member;
use crate::model::{ModelFit, Request, Time, WorkerId};
use crate::placement::affinity;
use crate::placement::balancer::Balancer;
use crate::shared::store::Store;

/// One worker's pools. Where a method takes a `route_pool`, that is the pool which the request's
/// route names, if it names one.
pub struct Pools {
    pools: Vec<Pool>,
    /// Whether Envoy gets its hosts from the shim.
    uses_eds: bool,
    pub(crate) aliases: Aliases,
}

/// Stands for one of a worker's [`Pools`]. The default is the first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PoolId(usize);

#[expect(
    clippy::indexing_slicing,
    reason = "a document has a pool, and the list never changes"
)]
impl Index<PoolId> for Pools {
    type Output = Pool;

    fn index(&self, id: PoolId) -> &Pool {
        &self.pools[id.0]
    }
}

#[expect(
    clippy::indexing_slicing,
    reason = "a document has a pool, and the list never changes"
)]
impl IndexMut<PoolId> for Pools {
    fn index_mut(&mut self, id: PoolId) -> &mut Pool {
        &mut self.pools[id.0]
    }
}

impl Pools {
    pub(crate) fn new(config: &Config, store: &Rc<dyn Store>, worker: WorkerId) -> Self {
        let pools = config
            .pools
            .iter()
            .map(|pool| Pool::new(pool, store.clone(), worker));
        Self {
            pools: pools.collect(),
            uses_eds: config.envoy.eds,
            aliases: Aliases::new(&config.aliases, &**store),
        }
    }

    /// Whether a request's model can change where it goes.
    pub fn needs_model(&self, route_pool: Option<&str>) -> bool {
        let mut reachable = self.reachable(route_pool);
        reachable
            .next()
            .is_some_and(|(_, first)| !first.fleet.is_uniform())
            || reachable.next().is_some()
            || !self.aliases.is_empty()
    }

    /// Whether a request must bring its [body](Request::body), for a remote indexer.
    pub fn needs_bodies(&self) -> bool {
        self.balancers(None).any(Balancer::has_indexer)
    }

    /// The kinds of engine that may get a request for `model`.
    pub fn engines(&self, route_pool: Option<&str>, model: Option<&str>) -> Engines {
        let all = self
            .balancers(route_pool)
            .fold(Engines::default(), |all, pool| all.and(pool.engines));
        if !all.are_mixed() {
            return all;
        }
        let serving = self
            .balancers(route_pool)
            .flat_map(|Balancer { fleet, .. }| {
                fleet
                    .slots(model)
                    .iter()
                    .filter_map(|slot| fleet.member(*slot))
            });
        serving.map(Member::engine).collect()
    }

    /// The `Host` header that the replica at this `ip:port` is sent.
    pub fn host_at(&self, address: &str) -> Option<&str> {
        let mut fleets = self.balancers(None).map(|pool| &pool.fleet);
        fleets.find_map(|fleet| Some(&*fleet.member(fleet.at(address)?)?.host))
    }

    /// Whether a request has its hints trusted, whatever its model is.
    pub fn all_trust_hints(&self, route_pool: Option<&str>) -> bool {
        self.balancers(route_pool)
            .all(|pool| pool.config.admission.trust_hints)
    }

    /// Whether the pool that gets `request` has `trust_hints`. If no replica serves the request now,
    /// it may yet move to any pool, so all must have it.
    pub fn trusts_hints(&self, request: &Request, now: Time) -> bool {
        let trusts = |pool: &Balancer| pool.config.admission.trust_hints;
        self.pool_for(request, now).is_some_and(|id| {
            let pool = &self[id].balancer;
            let is_served = !pool.fleet.slots(request.model.as_deref()).is_empty();
            trusts(pool)
                && (is_served
                    || self
                        .reachable(request.pool.as_deref())
                        .all(|(_, pool)| trusts(pool)))
        })
    }

    /// Whether `request` is only to be observed, and left to Envoy's own load balancer.
    pub fn only_observes(&self, request: &Request, now: Time) -> bool {
        self.balancers(None).any(|pool| pool.config.observe_only)
            && self.pool_for(request, now).is_some_and(|id| {
                let Balancer { config, fleet, .. } = &self[id].balancer;
                // With EDS, an empty pool leaves Envoy nothing to balance over.
                config.observe_only && (fleet.size() > 0 || !self.uses_eds)
            })
    }

    /// Of the pools that `request` can reach, the one that has the object which it names, or else
    /// the first that suits its model best.
    pub(crate) fn pool_for(&self, request: &Request, now: Time) -> Option<PoolId> {
        let (model, reachable) = (request.model.as_deref(), || {
            self.reachable(request.pool.as_deref())
        });
        let with_object = request.response.and_then(|key| {
            reachable().find(|(_, pool)| affinity::find_object(pool, key, now).is_some())
        });
        let with_object = with_object.filter(|(_, pool)| pool.fleet.serving(model).is_some());
        let (id, _) =
            with_object.or_else(|| reachable().min_by_key(|(_, pool)| Reverse(pool.fit(model))))?;
        Some(id)
    }

    /// The rule for `name`, if that is an alias. A model's own name escapes a pattern.
    pub(super) fn alias(&self, name: &str, route_pool: Option<&str>) -> Option<&Rc<Rule>> {
        self.aliases.find(name, route_pool, |except| {
            self.reachable(route_pool).any(|(_, pool)| {
                Some(&*pool.config.name) != except && pool.fit(Some(name)) >= ModelFit::Known
            })
        })
    }

    pub(super) fn store(&self) -> &dyn Store {
        &*self[PoolId::default()].balancer.store
    }

    pub(crate) fn named(&self, name: &str) -> Option<PoolId> {
        self.reachable(Some(name)).next().map(|(id, _)| id)
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = PoolId> + use<> {
        (0..self.pools.len()).map(PoolId)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Pool> {
        self.pools.iter()
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Pool> {
        self.pools.iter_mut()
    }

    /// The route's pool, or else the pools that have no routes of their own.
    pub(super) fn reachable(
        &self,
        route_pool: Option<&str>,
    ) -> impl Iterator<Item = (PoolId, &Balancer)> {
        self.ids()
            .zip(self.balancers(None))
            .filter(move |(_, pool)| match route_pool {
                Some(name) => pool.config.name == name,
                None => pool.config.routes.is_empty(),
            })
    }

    /// The route's pool, or else all pools, since a reservation may lead to any.
    fn balancers(&self, route_pool: Option<&str>) -> impl Iterator<Item = &Balancer> {
        let all = self.iter().map(|pool| &pool.balancer);
        all.filter(move |pool| route_pool.is_none_or(|name| pool.config.name == name))
    }
}
