//! What the engines that may get a request mean for how its body is read, and whether it can be served.

use super::Router;
use super::pool::Pool;
use crate::inspect::Engines;
use crate::model::messages::Member;
use crate::model::{Api, Purpose, Refusal, Request};

impl Router {
    /// The kinds of engine that may get a request for `model`. `pool` is that of its route.
    pub fn engines(&self, pool: Option<&str>, model: Option<&str>) -> Engines {
        let pools = || self.pools_named(pool);
        let all = pools().fold(Engines::default(), |all, pool| all.and(pool.engines));
        if !all.are_mixed() {
            return all;
        }
        let serving = pools().flat_map(|pool| {
            let slots = pool.fleet.slots(model).iter();
            slots.filter_map(|slot| pool.fleet.member(*slot))
        });
        serving.map(Member::engine).collect()
    }

    /// The `Host` header that the replica at this `ip:port` is sent.
    pub fn host_at(&self, address: &str) -> Option<&str> {
        let mut fleets = self.pools.iter().map(|pool| &pool.fleet);
        fleets.find_map(|fleet| Some(&*fleet.member(fleet.at(address)?)?.host))
    }

    /// Whether a request has its hints trusted whatever its model is.
    pub fn all_trust_hints(&self, pool: Option<&str>) -> bool {
        self.pools_named(pool)
            .all(|pool| pool.admission.trust_hints)
    }

    /// With no name, all of them: a reservation may lead to any.
    fn pools_named(&self, name: Option<&str>) -> impl Iterator<Item = &Pool> {
        let all = self.pools.iter();
        all.filter(move |pool| name.is_none_or(|name| pool.name == name))
    }
}

/// Why SGLang's stages, which each run only their own, could not serve `request`.
pub(super) fn refusal_by_stages(request: &Request) -> Option<Refusal> {
    match request.api {
        _ if request.purpose != Purpose::Work => None,
        // These take no bootstrap fields.
        Api::Scoring | Api::Vertex | Api::OllamaChat | Api::OllamaGenerate => {
            Some(Refusal::UnsplittableRoute)
        }
        _ => request.unsplittable.map(Refusal::UnsplittableField),
    }
}
