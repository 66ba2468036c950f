//! One pool as one worker sees it: its fleet, ledger, index and policy, joined into placements.

mod adapters;
mod bindings;
mod bookings;
mod caches;
mod news;
mod peers;
mod plan;
mod shortlist;
mod survey;
mod ties;
mod witness;

use hashbrown::HashMap;
use prost::Message;

use self::news::News;
use self::plan::{Crew, Inquiry, Setback, Stop};
use self::shortlist::Shortlist;
use self::witness::Witness;
use super::engines::refusal_by_stages;
use super::gatekeeper::{Approach, Gatekeeper, Halt};
use super::lookups::Lookups;
use super::waiters::{Wait, Waiters};
use crate::config::buckets::Buckets;
use crate::config::{Admission, PoolConfig};
use crate::inspect::Engines;
use crate::model::messages::{GateReport, Membership, PoolReport, QueueReport, Watermarks};
use crate::model::{
    Fleet, Headers, Leg, ModelFit, Overload, Refusal, Request, RequestId, Rng, Slot, Time,
    WaitCause, WorkerId,
};
use crate::placement::hints::{self};
use crate::policy::Candidate;
use crate::shared::index::{Index, Path, Popularity};
use crate::shared::leases::LeaseTable;
use crate::shared::ledger::{Booking, Ledger};
use crate::shared::queue_depth::QueueDepth;
use crate::shared::store::{self, Store};

/// How often a decision is made again because another worker booked the same replica.
const MAX_REDECISIONS: usize = 4;
/// A request whose plan cannot be booked so many times over waits, so that the worker does not spin.
const MAX_DECISIONS: usize = 32;

pub(super) struct Pool {
    pub name: String,
    pub fleet: Fleet,
    /// The kinds of engine in it.
    pub engines: Engines,
    pub admission: Admission,
    pub waiters: Waiters,
    pub queue_depth: QueueDepth,
    pub gatekeeper: Gatekeeper,
    pub lookups: Lookups,
    pub buckets: Buckets,
    /// False while the shim is silent, when its verdicts on dead replicas go stale.
    pub trusts_shim: bool,
    /// The reservations that this worker holds.
    pub reserved: u32,
    pub news: News,
    /// Whether it leaves the balancing to Envoy.
    pub only_observes: bool,
    /// As the document has it.
    pub config: PoolConfig,
    /// The live settings in effect.
    settings: String,
    crews: Vec<Crew>,
    /// Whether any crew goes by the index.
    uses_prefixes: bool,
    non_cached_tokens: u32,
    /// Of the replicas that have cache events.
    watermarks: HashMap<Slot, Watermarks>,
    ledger: Ledger,
    index: Index,
    popularity: Popularity,
    shortlist: Shortlist,
    witness: Witness,
}

/// Why a request is being decided.
#[derive(Clone, Copy)]
pub(super) enum Ask {
    Arrive,
    /// It has its quotas or its matches, and arrives again.
    Return,
    /// It waited for the fleet, and now comes to the queue.
    Resume,
    /// Its turn has come, and `slot` is said to have room.
    Grant {
        slot: Option<Slot>,
    },
    /// It goes wherever Envoy sends it, and the choice is only noted.
    Observe,
    /// It is not to be sent at all, and is taken to arrive or to have waited for its turn.
    Explain {
        has_waited: bool,
    },
}

/// A request's bookings.
pub(super) struct Placement {
    /// On the replica that answers.
    pub booking: Booking,
    /// On the one that prefills for it, if another does.
    pub prefill: Option<Booking>,
}

impl From<Booking> for Placement {
    fn from(booking: Booking) -> Self {
        Self {
            booking,
            prefill: None,
        }
    }
}

/// Why a request got no booking.
pub(super) enum Unplaced {
    Wait(Wait),
    Refuse(Refusal),
}

impl Pool {
    pub fn new(config: &PoolConfig, owner: WorkerId) -> Self {
        let mut pool = Self {
            name: config.name.clone(),
            fleet: Fleet::default(),
            engines: Engines::default(),
            admission: config.admission.clone(),
            waiters: Waiters::default(),
            queue_depth: QueueDepth::new(&config.name, owner),
            gatekeeper: Gatekeeper::new(&config.name, owner),
            trusts_shim: true,
            reserved: 0,
            config: config.clone(),
            settings: String::new(),
            lookups: Lookups::default(),
            buckets: config.buckets.clone(),
            crews: Vec::new(),
            uses_prefixes: false,
            non_cached_tokens: 0,
            watermarks: HashMap::new(),
            ledger: Ledger::new(
                &config.name,
                owner,
                config.hang_timeout,
                config.peers.is_some(),
            ),
            news: News::default(),
            only_observes: false,
            index: Index::new(&config.name),
            popularity: Popularity::default(),
            shortlist: Shortlist::default(),
            witness: Witness::default(),
        };
        pool.reconfigure();
        pool
    }

    /// The hints that its decisions go by.
    pub fn read_routing(
        &self,
        headers: Headers<'_>,
        request: &mut Request,
    ) -> Result<hints::Routing, Refusal> {
        let mut routing = hints::Routing::read(headers, request, &self.admission);
        routing.read_labels(headers, self.session_headers());
        routing.slo = self.buckets.slo(headers)?;
        Ok(routing)
    }

    /// Decides, books and records the choice. The prefix is matched anew each time.
    pub fn place(
        &mut self,
        store: &dyn Store,
        (id, request): (RequestId, &mut Request),
        routing: &hints::Routing,
        ask: Ask,
        now: Time,
        rng: &mut Rng,
    ) -> Result<Placement, Unplaced> {
        let path = self.receive(store, request, ask, now)?;
        if request.body.is_some() && self.has_indexer() {
            return Err(Unplaced::Wait(Wait::undecided(WaitCause::Lookup, now)));
        }
        let scope = self.scope(store, request, routing, ask, now);
        let inquiry = Inquiry {
            store,
            routing,
            path: &path,
            scope: &scope,
            ask,
            now,
        };
        let (itinerary, first, cached_tokens) = self.set_out(&inquiry, request)?;
        let prefill_rate = self.ledger.pool_rate();
        let wait = |cause| Wait {
            cached_tokens,
            prefill_rate,
            pin: scope.pin,
            subset: scope.subset.clone().unwrap_or_default(),
            ..Wait::undecided(cause, now)
        };
        self.pass_gates(&inquiry, id, request, cached_tokens)
            .map_err(|halt| match halt {
                Halt::QuotaRequest => Unplaced::Wait(wait(WaitCause::Quota)),
                Halt::Wait {
                    shut,
                    is_deferred,
                    cached_tokens,
                } => Unplaced::Wait(Wait {
                    shut: shut.map(Box::new),
                    is_deferred,
                    cached_tokens,
                    ..wait(WaitCause::Gate)
                }),
                Halt::Refuse(shut) => Unplaced::Refuse(Overload::Gate(shut).into()),
            })?;

        let mut first = Some(first);
        for redecisions in 0..MAX_DECISIONS {
            let insist = redecisions >= MAX_REDECISIONS;
            self.witness.attend(ask, now);
            let plan = match self.plan(
                &inquiry,
                request,
                &itinerary,
                first.take(),
                cached_tokens,
                rng,
            ) {
                Ok(plan) => plan,
                Err(Setback::Outdated) => continue,
                Err(Setback::Refuse(refusal)) => return Err(Unplaced::Refuse(refusal)),
                Err(Setback::Wait {
                    cause,
                    slots,
                    bound,
                }) => {
                    let mut wait = wait(cause);
                    match self.is_divided() {
                        true => (wait.pin, wait.subset) = (bound, slots),
                        false => wait.pin = wait.pin.or(bound),
                    }
                    return Err(Unplaced::Wait(wait));
                }
            };
            if let Ok(Placement { booking, prefill }) =
                self.book_plan(&inquiry, request, &plan, insist)
            {
                self.sample(&inquiry, request, &plan.prefill.unwrap_or(plan.leg));
                let booking = self.commit(store, request, path, booking, now);
                let prefill = prefill.map(|prefill| {
                    let path = self.index.look_up(store, request);
                    self.commit(store, request, path, prefill, now)
                });
                return Ok(Placement { booking, prefill });
            }
        }
        Err(Unplaced::Wait(wait(WaitCause::Full)))
    }

    /// Decides, but passes no gate and books nothing. Returns the leg that would prefill.
    pub fn rehearse(
        &mut self,
        store: &dyn Store,
        request: &mut Request,
        routing: &hints::Routing,
        ask: Ask,
        now: Time,
        rng: &mut Rng,
    ) -> Result<Leg, Unplaced> {
        self.witness.attend(ask, now);
        let path = self.receive(store, request, ask, now)?;
        let scope = self.scope(store, request, routing, ask, now);
        let inquiry = Inquiry {
            store,
            routing,
            path: &path,
            scope: &scope,
            ask,
            now,
        };
        let (itinerary, first, cached_tokens) = self.set_out(&inquiry, request)?;
        let leg = match self.plan(
            &inquiry,
            request,
            &itinerary,
            Some(first),
            cached_tokens,
            rng,
        ) {
            Ok(plan) => plan.prefill.unwrap_or(plan.leg),
            Err(Setback::Refuse(refusal)) => return Err(Unplaced::Refuse(refusal)),
            Err(Setback::Wait { cause, .. }) => {
                return Err(Unplaced::Wait(Wait::undecided(cause, now)));
            }
            Err(Setback::Outdated) => return Err(Unplaced::Refuse(Refusal::NoReplica)),
        };
        if matches!(ask, Ask::Observe) {
            self.sample(&inquiry, request, &leg);
        }
        Ok(leg)
    }

    /// Whether its replicas differ by bucket or by stage.
    pub fn is_divided(&self) -> bool {
        self.buckets.is_declared() || self.fleet.has_stages()
    }

    pub fn has_indexer(&self) -> bool {
        self.crews
            .iter()
            .any(|crew| crew.policy.indexer().is_some())
    }

    /// The headers that name sessions.
    pub fn session_headers(&self) -> impl Iterator<Item = &String> {
        self.crews
            .iter()
            .filter_map(|crew| Some(&crew.policy.sessions()?.session_id_header))
    }

    /// Why it can serve no request for `model`.
    pub fn refusal_for(&self, model: Option<&str>) -> Option<Refusal> {
        match self.fleet.serving(model) {
            None => Some(Refusal::UnknownModel(model.unwrap_or_default().into())),
            Some(_) => self.fleet.is_unavailable().then_some(Refusal::Unavailable),
        }
    }

    pub fn fit(&self, model: Option<&str>) -> ModelFit {
        let is_declared = self
            .config
            .models
            .iter()
            .any(|declared| Some(&**declared) == model);
        self.fleet.fit(model).max(if is_declared {
            ModelFit::Known
        } else {
            ModelFit::None
        })
    }

    /// Takes a membership from the shim, and keeps it for workers that start while the shim is away.
    pub fn adopt(&mut self, store: &dyn Store, membership: Membership) {
        let key = store::key(&self.name, "members");
        store::update(store, &key, |stored| {
            let is_newer =
                Membership::decode(stored).is_ok_and(|stored| stored.version >= membership.version);
            (
                if is_newer {
                    stored.to_vec()
                } else {
                    membership.encode_to_vec()
                },
                (),
            )
        });
        self.follow(store, membership);
    }

    /// Takes the membership that another worker kept.
    pub fn recall(&mut self, store: &dyn Store) {
        if let Ok(stored) =
            Membership::decode(&*store.get(&store::key(&self.name, "members")).bytes)
        {
            self.follow(store, stored);
        }
    }

    pub fn audit(&mut self, store: &dyn Store, roster: &LeaseTable) {
        self.ledger.audit(store, roster);
        self.queue_depth.audit(store, roster);
        self.gatekeeper.debits.audit(store, roster);
    }

    pub fn review_speed(&mut self) {
        self.ledger.update_pool_rate(&self.fleet);
    }

    pub fn has_news(&self) -> bool {
        !self.news.is_empty()
            || self.ledger.has_changes()
            || self.waiters.has_news()
            || self.gatekeeper.has_news()
            || self.lookups.has_news()
    }

    pub fn take_report(&mut self, now: Time) -> PoolReport {
        PoolReport {
            pages: self.ledger.take_changes(now),
            queue: QueueReport {
                debits: self.gatekeeper.debits.take_report(),
                ..self.waiters.take_report(now)
            },
            gates: Some(self.gatekeeper.take_report())
                .filter(|news| *news != GateReport::default()),
            lookups: self.lookups.take_report(),
            reserved: self.reserved,
            ..self.news.take()
        }
    }

    pub fn forget_reports(&mut self) {
        self.ledger.forget_reports();
        self.waiters.forget_reports();
        self.gatekeeper.forget_reports();
    }

    fn follow(&mut self, store: &dyn Store, membership: Membership) {
        if self.fleet.adopt(membership)
            && let Some(membership) = self.fleet.membership()
        {
            self.ledger.apply_membership(store, &membership.members);
            self.engines = membership
                .members
                .iter()
                .map(|member| member.engine())
                .collect();
            if membership.settings != self.settings {
                self.settings = membership.settings.clone();
                self.reconfigure();
            }
        }
    }

    /// The shim has checked the settings, but against a newer document perhaps.
    fn reconfigure(&mut self) {
        let live = serde_json::from_str(&self.settings).ok();
        let live = live.and_then(|live| self.config.with_settings(&live).ok());
        let config = live.as_ref().unwrap_or(&self.config);
        self.buckets = config.buckets.clone();
        self.crews = Crew::all_of(self.buckets.all());
        self.uses_prefixes = config.uses_prefixes();
        self.non_cached_tokens = config.non_cached_tokens;
        self.admission = config.admission.clone();
        self.only_observes = config.observe_only;
        self.ledger.set_hang_timeout(config.hang_timeout);
    }

    fn others_wait(&self, store: &dyn Store, ask: Ask) -> bool {
        !matches!(ask, Ask::Grant { .. })
            && self
                .queue_depth
                .others_wait(store, matches!(ask, Ask::Resume))
    }

    fn pass_gates(
        &mut self,
        inquiry: &Inquiry<'_>,
        id: RequestId,
        request: &Request,
        cached_tokens: u32,
    ) -> Result<(), Halt> {
        if self.admission.gates.checks().is_empty()
            || !request.purpose.needs_room()
            || !request.tried.is_empty()
        {
            return Ok(());
        }
        let approach = Approach {
            id,
            request,
            routing: inquiry.routing,
            cached_tokens,
            admission: &self.admission,
            replicas: self.fleet.size(),
            trusts_shim: self.trusts_shim,
            is_behind: self.others_wait(inquiry.store, inquiry.ask),
        };
        self.gatekeeper.admit(inquiry.store, &approach)
    }

    /// Checks that the pool can serve `request` at all, and looks its prompt up.
    fn receive(
        &mut self,
        store: &dyn Store,
        request: &mut Request,
        ask: Ask,
        now: Time,
    ) -> Result<Path, Unplaced> {
        let model = request.model.as_deref();
        if self.fleet.membership().is_none() {
            return Err(Unplaced::Wait(Wait::undecided(
                WaitCause::FleetUnknown,
                now,
            )));
        } else if let Some(refusal) = self.refusal_for(model) {
            return Err(Unplaced::Refuse(refusal));
        } else if let Some(refusal) = refusal_by_stages(request)
            && self.fleet.bootstraps(model)
        {
            return Err(Unplaced::Refuse(refusal));
        }
        let path = self.match_prefix(store, request);
        let replicas = self.fleet.size();
        request.popular_tokens = match ask {
            Ask::Arrive | Ask::Observe if self.uses_prefixes => {
                self.popularity.observe(request, &path, replicas)
            }
            Ask::Explain { .. } => self.popularity.clone().observe(request, &path, replicas),
            _ => request.popular_tokens,
        };
        Ok(path)
    }

    /// The crews that `request` tries, the candidates of the first that prefills, and the most that they hold of it.
    fn set_out(
        &mut self,
        inquiry: &Inquiry<'_>,
        request: &Request,
    ) -> Result<(Vec<Stop>, Vec<Candidate>, u32), Unplaced> {
        let itinerary = self.itinerary(request, inquiry.routing);
        let Some(&(prefill, answering)) = itinerary.first() else {
            return Err(Unplaced::Refuse(Refusal::NoBucket));
        };
        let first = self.survey(inquiry, request, prefill.unwrap_or(answering), None);
        let held = first.iter().map(|candidate| candidate.cached_tokens);
        let cached_tokens = held.max().unwrap_or(0);
        Ok((itinerary, first, cached_tokens))
    }

    /// Fills in what the pool knows of `request`, and looks its prompt up.
    fn match_prefix(&self, store: &dyn Store, request: &mut Request) -> Path {
        let model = request.model.as_deref();
        request.adapter = request.adapter.or_else(|| self.fleet.adapter(model?));
        request.estimate_tokens(self.fleet.bytes_per_token(model));
        match self.uses_prefixes {
            true => self.index.look_up(store, request),
            false => Path::default(),
        }
    }
}
