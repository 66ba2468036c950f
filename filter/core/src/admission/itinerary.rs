//! The targets of one request for an alias, in the order that it tries them.
//!
//! First comes its side of the split. The other sides stand in only for one that has no replica, so
//! that a conversation keeps its cache under load. Last come the fallbacks.

use std::rc::Rc;

use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use xxhash_rust::xxh64::xxh64;

use super::aliases::Rule;
use super::pools::Pools;
use super::stickiness::Conversations;
use crate::config::{Alias, AliasTarget};
use crate::inspect::Opening;
use crate::model::messages::{AliasFallback, TargetId};
use crate::model::{Fallback, FallbackCause, Prompt, Request, Rng, Time};
use crate::placement::affinity;

/// An engine's refusal may be for length if the prompt would not fit at this multiple of its estimate.
const ESTIMATE_MARGIN: u32 = 2;

pub(crate) struct Itinerary {
    /// The name that the client asked for.
    pub asked: String,
    /// Why the request last left a target.
    pub cause: Option<FallbackCause>,
    /// Whether the current target's engine has found the request too long.
    pub is_too_long: bool,
    /// The targets that it has left, until they are reported.
    pub left: Vec<AliasFallback>,
    rule: Rc<Rule>,
    route_pool: Option<String>,
    /// Places in [`Alias::all`]: the current target's, and those of the targets still to try.
    order: Vec<usize>,
}

/// What a target could do for a request now.
#[derive(Clone, Copy, Default)]
struct Prospect {
    has_replica: bool,
    /// The most tokens in a prompt and its output.
    context: Option<u32>,
    is_too_long: bool,
    may_be_too_long: bool,
}

impl Prospect {
    fn obstacle(self) -> Option<FallbackCause> {
        match self {
            _ if !self.has_replica => Some(FallbackCause::NoReplica),
            _ => self.is_too_long.then_some(FallbackCause::TooLong),
        }
    }
}

impl Itinerary {
    /// `None` if `asked` is no alias. The caller must [`Self::choose`] a target.
    pub fn new(pools: &Pools, asked: &str, route_pool: Option<&str>) -> Option<Self> {
        let rule = pools.alias(asked, route_pool)?;
        Some(Self::of(rule.clone(), asked, route_pool))
    }

    /// For a request that names its target itself.
    pub fn to_model(model: &str, asked: &str, route_pool: Option<&str>) -> Option<Self> {
        Alias::check_name(model).ok()?;
        let alias = Alias {
            targets: vec![model.to_owned().into()],
            ..Alias::default()
        };
        let name = String::new();
        Some(Self::of(Rc::new(Rule { name, alias }), asked, route_pool))
    }

    fn of(rule: Rc<Rule>, asked: &str, route_pool: Option<&str>) -> Self {
        Self {
            asked: asked.into(),
            cause: None,
            is_too_long: false,
            left: Vec::new(),
            order: (0..rule.alias.all().count()).collect(),
            rule,
            route_pool: route_pool.map(Into::into),
        }
    }

    /// What a retry needs to carry on: `place.place…;cause;is too long;route's pool;name`.
    pub fn to_header(&self) -> String {
        let order = Vec::from_iter(self.order.iter().map(usize::to_string)).join(".");
        let cause = self.cause.map_or("", FallbackCause::name);
        let route_pool = self.route_pool.as_deref().unwrap_or_default();
        let asked = utf8_percent_encode(&self.asked, NON_ALPHANUMERIC);
        format!("{order};{cause};{};{route_pool};{asked}", self.is_too_long)
    }

    /// Reads what [`Self::to_header`] wrote. `None` if the alias has gone since.
    pub fn from_header(pools: &Pools, header: &str) -> Option<Self> {
        let fields = Vec::from_iter(header.split(';'));
        let [order, cause, is_too_long, route_pool, asked] = fields.try_into().ok()?;
        let asked = percent_decode_str(asked).decode_utf8_lossy();
        let route_pool = Some(route_pool).filter(|pool| !pool.is_empty());
        let whole = Self::new(pools, &asked, route_pool)?;
        let places = order.split('.').take(whole.order.len());
        let place = |place: &str| place.parse().ok().filter(|it| whole.order.contains(it));
        Some(Self {
            order: places.map(place).collect::<Option<_>>()?,
            cause: cause.parse().ok(),
            is_too_long: is_too_long == "true",
            ..whole
        })
    }

    /// Picks the request's side, or the first target after it that can serve the request.
    pub fn choose(
        &mut self,
        pools: &Pools,
        request: &Request,
        (session, opening): (Option<u64>, Option<Opening>),
        is_dry_run: bool,
        rng: &mut Rng,
        now: Time,
    ) {
        // Only the replica that has stored a response can follow it up.
        let stores_it = |place: &usize| self.stores_response(*place, pools, request, now);
        if let Some(place) = self.order.iter().copied().find(stores_it) {
            self.order = vec![place];
            return;
        }
        let rule = self.rule.clone();
        let conversations = Conversations {
            store: pools.store(),
            alias: &rule.name,
            now,
            is_dry_run,
        };
        let conversation = conversations.recognise(request, session, opening, rng);
        let sides = rule.alias.targets.iter().enumerate();
        let mut ranked = Vec::from_iter(sides.filter(|(_, side)| side.weight() > 0).map(
            |(place, side)| match side_id(&rule, side) {
                id if Some(id) == conversation.side => (0.0, place),
                id => (distance(conversation.draw, id, side.weight()), place),
            },
        ));
        ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
        let fallbacks = rule.alias.targets.len()..rule.alias.all().count();
        let sides = ranked.into_iter().map(|(_, place)| place);
        self.order = sides.chain(fallbacks).collect();

        let first = self.order.first().copied().unwrap_or_default();
        if self.order.len() > 1
            && let Some(cause) = self.prospect(first, pools, request, now).obstacle()
        {
            self.leave(cause, pools, request, now);
        }
        // A conversation comes back from a fallback, but stays on a side that has stood in.
        let mut places = self.order.first().into_iter().chain([&first]);
        if let Some(side) = places.find_map(|place| rule.alias.targets.get(*place)) {
            conversations.remember(&conversation, side_id(&rule, side));
        }
    }

    /// Moves on to the next target that can serve the request, and returns whether there is one.
    pub fn leave(
        &mut self,
        cause: FallbackCause,
        pools: &Pools,
        request: &Request,
        now: Time,
    ) -> bool {
        let Some(next) = self.next(cause, pools, request, now) else {
            return false;
        };
        self.left.extend(self.id().map(|target| AliasFallback {
            target,
            cause: cause.name().into(),
        }));
        self.order.drain(..next);
        self.cause = Some(cause);
        true
    }

    /// Makes the current target the last.
    pub fn settle(&mut self) {
        self.order.truncate(1);
    }

    /// The current target's model.
    pub fn model(&self) -> &str {
        self.model_of(self.current())
    }

    /// The current target's pool, or else the route's.
    pub fn pool(&self) -> Option<String> {
        self.pool_of(self.current())
    }

    /// The current target in metrics, unless the request has named it.
    pub fn id(&self) -> Option<TargetId> {
        let alias = Some(&self.rule.name).filter(|name| !name.is_empty())?;
        Some(TargetId {
            alias: alias.clone(),
            target: self.current()?.label(alias),
        })
    }

    /// When the router should give the request back for another target, if there is one.
    pub fn fallback(&self, pools: &Pools, request: &Request, now: Time) -> Option<Fallback> {
        self.next(FallbackCause::NoReplica, pools, request, now)?;
        let covers_overload = self
            .next(FallbackCause::Wait, pools, request, now)
            .is_some();
        let max_wait = self.rule.alias.max_wait.filter(|_| covers_overload);
        Some(Fallback {
            covers_overload,
            deadline: max_wait.map(|max_wait| now + max_wait),
        })
    }

    /// Whether the request is near the end of the current target's context, and another has more.
    pub fn may_be_too_long(&self, pools: &Pools, request: &Request, now: Time) -> bool {
        let is_near = |place: &usize| self.prospect(*place, pools, request, now).may_be_too_long;
        let next = self.next(FallbackCause::TooLong, pools, request, now);
        next.is_some() && self.order.first().is_some_and(is_near)
    }

    /// Whether every pool that the request may come to has `trust_hints`.
    pub fn trusts_hints(&self, pools: &Pools, request: &Request, now: Time) -> bool {
        let mut places = self.order.iter();
        places.all(|place| pools.trusts_hints(&self.probe(*place, request), now))
    }

    /// The index in `order` of the target to which the request would move for `cause`.
    fn next(
        &self,
        cause: FallbackCause,
        pools: &Pools,
        request: &Request,
        now: Time,
    ) -> Option<usize> {
        let prospect = |place| self.prospect(place, pools, request, now);
        let (current, later) = self.order.split_first()?;
        let suits = |place: &usize| {
            let (is_side, other) = (*place < self.rule.alias.targets.len(), prospect(*place));
            let has_more_context = || {
                let contexts = other.context.zip(prospect(*current).context);
                contexts.is_none_or(|(other, current)| other > current)
            };
            other.obstacle().is_none()
                && match cause {
                    FallbackCause::NoReplica => true,
                    FallbackCause::Wait => !is_side,
                    FallbackCause::TooLong => !is_side && has_more_context(),
                }
        };
        later.iter().position(suits).map(|index| index + 1)
    }

    fn prospect(&self, place: usize, pools: &Pools, request: &Request, now: Time) -> Prospect {
        let mut probe = self.probe(place, request);
        let Some(pool) = pools.pool_for(&probe, now).map(|id| &pools[id]) else {
            return Prospect::default();
        };
        let (target, fleet) = (self.target(place), &pool.balancer.fleet);
        let model = self.model_of(target);
        probe.estimate_tokens(fleet.bytes_per_token(Some(model)));
        let configured = target.and_then(|target| target.max_model_len);
        let context = configured.map(u32::from).or(fleet.context_length(model));
        let exceeds = |tokens: u32| {
            let total = tokens.saturating_add(request.max_tokens.unwrap_or(0));
            context.is_some_and(|context| total > context)
        };
        let is_within =
            |subset: &String| !fleet.within(fleet.slots(Some(model)), subset).is_empty();
        Prospect {
            has_replica: pool.balancer.refusal_for(Some(model)).is_none()
                && pool.outage(&probe, None).is_none()
                && request.subset.as_ref().is_none_or(is_within),
            context,
            // The tokens may be those of a whole list of prompts.
            is_too_long: exceeds(probe.tokens / request.sequences()),
            may_be_too_long: exceeds(probe.tokens.saturating_mul(ESTIMATE_MARGIN)),
        }
    }

    fn stores_response(&self, place: usize, pools: &Pools, request: &Request, now: Time) -> bool {
        let find = |key| {
            let probe = self.probe(place, request);
            let pool = &pools[pools.pool_for(&probe, now)?].balancer;
            let slot = affinity::find_object(pool, key, now)?;
            Some(pool.fleet.slots(probe.model.as_deref()).contains(&slot))
        };
        request.response.and_then(find) == Some(true)
    }

    /// As much of the request, for the target at `place`, as says which pool gets it and how long it is.
    fn probe(&self, place: usize, request: &Request) -> Request {
        let target = self.target(place);
        Request {
            model: Some(self.model_of(target).into()),
            pool: self.pool_of(target),
            prompt: Prompt {
                blocks: request.prompt.blocks.iter().take(1).copied().collect(),
                size: request.prompt.size,
            },
            unread_bytes: request.unread_bytes,
            api: request.api,
            purpose: request.purpose,
            response: request.response,
            ..Request::default()
        }
    }

    fn current(&self) -> Option<&AliasTarget> {
        self.target(*self.order.first()?)
    }

    fn target(&self, place: usize) -> Option<&AliasTarget> {
        self.rule.alias.all().nth(place)
    }

    fn model_of<'a>(&'a self, target: Option<&'a AliasTarget>) -> &'a str {
        let model = target.and_then(|target| target.model.as_deref());
        model.unwrap_or(&self.asked)
    }

    fn pool_of(&self, target: Option<&AliasTarget>) -> Option<String> {
        let pool = target.and_then(|target| target.pool.as_ref());
        pool.or(self.route_pool.as_ref()).cloned()
    }
}

/// Names a side, whatever its place and its weight.
fn side_id(rule: &Rule, side: &AliasTarget) -> u32 {
    xxh64(side.label(&rule.name).as_bytes(), 0) as u32
}

/// Weighted rendezvous hashing. The nearest side wins, each in proportion to its weight, and a change
/// of weights moves as few draws as can be.
fn distance(draw: u64, side: u32, weight: u32) -> f64 {
    let hash = xxh64(&side.to_le_bytes(), draw) as u32;
    let uniform = (f64::from(hash) + 0.5) / (f64::from(u32::MAX) + 1.0);
    -uniform.ln() / f64::from(weight)
}
