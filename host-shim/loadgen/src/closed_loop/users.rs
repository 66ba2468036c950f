//! The users as a state machine: replies and the time go in, requests come out.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rand::{Rng, SeedableRng, rngs::Xoshiro256PlusPlus};

use super::playlist::Playlist;
use super::settings::ClosedLoop;
use crate::workload::{Conversation, Turn};
use crate::{Error, Failure, Request, Retry, Role, Segment, Tokens, TurnSample};

/// How long an agent waits for a reply's headers before it gives up on the turn.
pub const HEADERS_TIMEOUT: Duration = Duration::from_secs(600);

const MAX_RETRIES: u32 = 10;
/// Without `Retry-After`, the wait doubles from the first of these to the second, as in the SDKs.
const FIRST_BACK_OFF: Duration = Duration::from_millis(500);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(8);
/// Keeps a user whose turns fail at once from spinning.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

/// Names one agent in one replay of a conversation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AgentId {
    /// The same for a main agent, its subagents and its forks.
    pub session: u64,
    /// 0 for the main agent.
    pub agent: u32,
}

/// One try at a turn.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Attempt {
    /// Names the turn in calls to [`Users`].
    pub turn: u64,
    /// Who sends it.
    pub user: usize,
    /// Whose turn it is.
    pub agent: AgentId,
    /// The request. It arrives when this try is due.
    pub request: Request,
    /// The segment that stands for the reply in later prompts.
    pub reply: Segment,
    /// The session headers, if they are wanted.
    pub headers: Vec<(&'static str, String)>,
}

/// The clients of a closed loop. Time is a [`Duration`] since the start of the run.
pub struct Users {
    settings: ClosedLoop,
    playlist: Playlist,
    /// What each user is replaying.
    sessions: Vec<Session>,
    rng: Xoshiro256PlusPlus,
    /// The turns that are scheduled or under way.
    open: BTreeMap<u64, OpenTurn>,
    scheduled: u64,
    /// When each turn's next try is due.
    due: BTreeSet<(Duration, u64)>,
    samples: Vec<TurnSample>,
}

#[derive(Clone, Copy)]
struct Session {
    id: u64,
    script: usize,
    open_turns: usize,
}

struct OpenTurn {
    /// Its place in its conversation.
    index: usize,
    first_due: Duration,
    sample: TurnSample,
}

impl Users {
    /// Users who join one by one during the first half of the warm-up, each in mid-conversation.
    pub fn new(settings: &ClosedLoop) -> Result<Self, Error> {
        settings.validate()?;
        let mut users = Self {
            settings: settings.clone(),
            playlist: Playlist::new(settings)?,
            sessions: Vec::new(),
            rng: Xoshiro256PlusPlus::seed_from_u64(settings.seed),
            open: BTreeMap::new(),
            scheduled: 0,
            due: BTreeSet::new(),
            samples: Vec::new(),
        };
        let starts = users.playlist.starting_points(settings.users);
        for (user, (script, turn)) in starts.into_iter().enumerate() {
            let session = users.new_session(script);
            users.sessions.push(session);
            let joins = settings.warm_up / 2 * user as u32 / settings.users as u32;
            users.schedule(user, turn, joins);
        }
        Ok(users)
    }

    /// When the next try is due, if that is within the run.
    pub fn next_deadline(&self) -> Option<Duration> {
        let (due, _) = self.due.first()?;
        (*due < self.settings.duration).then_some(*due)
    }

    /// Takes a try that is due by `now`. Report its outcome to [`Self::end`].
    pub fn poll(&mut self, now: Duration) -> Option<Attempt> {
        self.next_deadline().filter(|due| *due <= now)?;
        let (due, id) = self.due.pop_first()?;
        let open = self.open.get_mut(&id)?;
        open.sample.lateness += (now - due).as_secs_f64();
        let (user, index) = (open.sample.user, open.index);
        let (conversation, turn) = self.turn(user, index);
        let session = self.sessions[user].id;
        let mut messages = conversation.messages(turn.answered, |role, id| match role {
            Role::System => salted(id, self.settings.seed),
            Role::User | Role::Assistant => salted(id, session),
        });
        let reply = messages.pop()?.segments.pop()?;
        let agent = AgentId {
            session,
            agent: turn.agent,
        };
        let headers = self.settings.session_headers.then(|| headers(agent));
        let own_session = |name| (name, format!("{session:016x}-{}", agent.agent));
        let own_session = self.settings.agent_header.map(own_session);
        Some(Attempt {
            turn: id,
            user,
            agent,
            request: Request {
                arrival: due,
                messages,
                output_tokens: reply.tokens,
            },
            reply,
            headers: headers.into_iter().flatten().chain(own_session).collect(),
        })
    }

    /// A turn's reply has begun.
    pub fn first_token(&mut self, turn: u64, now: Duration) {
        if let Some(open) = self.open.get_mut(&turn) {
            open.sample.first_token = Some(open.elapsed(now));
        }
    }

    /// A try has ended. Its user retries, or goes on to the next turn.
    pub fn end(&mut self, turn: u64, now: Duration, result: Result<Tokens, Failure>) {
        if now > self.settings.duration {
            return;
        }
        let Some(mut open) = self.open.remove(&turn) else {
            return;
        };
        let failure = result.as_ref().err();
        if let Some(delay) = failure.and_then(|it| retry_delay(it.retry, open.sample.retries)) {
            open.sample.retries += 1;
            open.sample.first_token = None;
            self.due.insert((now.saturating_add(delay), turn));
            self.open.insert(turn, open);
            return;
        }
        let resumes = now + failure.map_or(Duration::ZERO, |_| PAUSE_AFTER_FAILURE);
        self.go_on(open.sample.user, open.index, resumes);
        if now >= self.settings.warm_up {
            self.samples.push(open.into_sample(now, Some(result)));
        }
    }

    /// The turns that have ended since the warm-up.
    pub fn samples(&self) -> &[TurnSample] {
        &self.samples
    }

    /// Ends the run. Returns the turns that ended after the warm-up, and those still under way.
    pub fn finish(mut self) -> Vec<TurnSample> {
        let end = self.settings.duration;
        let under_way = self.open.into_values().filter(|open| open.first_due < end);
        self.samples
            .extend(under_way.map(|open| open.into_sample(end, None)));
        self.samples
    }

    /// Schedules what follows a turn, or else the next conversation once this one is over.
    fn go_on(&mut self, user: usize, ended: usize, now: Duration) {
        let session = &mut self.sessions[user];
        session.open_turns -= 1;
        let mut next = self.playlist.scripts[session.script].next[ended].clone();
        if next.is_empty() && session.open_turns == 0 {
            let script = self.playlist.take();
            self.sessions[user] = self.new_session(script);
            next.clone_from(&self.playlist.scripts[script].first);
        }
        for index in next {
            let (_, turn) = self.turn(user, index);
            let due = now.saturating_add(turn.pause.min(self.settings.max_pause));
            self.schedule(user, index, due);
        }
    }

    fn new_session(&mut self, script: usize) -> Session {
        Session {
            id: self.rng.next_u64(),
            script,
            open_turns: 0,
        }
    }

    fn schedule(&mut self, user: usize, index: usize, due: Duration) {
        let (conversation, turn) = self.turn(user, index);
        let sample = TurnSample {
            user,
            prompt_tokens: conversation.tokens(turn.prompt),
            arrival: due.as_secs_f64(),
            ..TurnSample::default()
        };
        let open = OpenTurn {
            index,
            first_due: due,
            sample,
        };
        self.sessions[user].open_turns += 1;
        self.scheduled += 1;
        self.open.insert(self.scheduled, open);
        self.due.insert((due, self.scheduled));
    }

    fn turn(&self, user: usize, index: usize) -> (&Conversation, &Turn) {
        let script = &self.playlist.scripts[self.sessions[user].script];
        let conversation = &self.settings.conversations.0[script.conversation];
        (conversation, &conversation.turns[index])
    }
}

impl OpenTurn {
    fn elapsed(&self, now: Duration) -> f64 {
        now.saturating_sub(self.first_due).as_secs_f64()
    }

    fn into_sample(self, now: Duration, result: Option<Result<Tokens, Failure>>) -> TurnSample {
        TurnSample {
            elapsed: self.elapsed(now),
            result,
            ..self.sample
        }
    }
}

fn retry_delay(retry: Retry, retries: u32) -> Option<Duration> {
    match retry {
        _ if retries == MAX_RETRIES => None,
        Retry::Never => None,
        Retry::After(delay) => Some(delay),
        Retry::WithBackOff => Some((FIRST_BACK_OFF * (1 << retries)).min(LONGEST_BACK_OFF)),
    }
}

/// Distinct ids stay distinct under one salt.
fn salted(id: u64, salt: u64) -> u64 {
    id ^ salt.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

fn headers(AgentId { session, agent }: AgentId) -> Vec<(&'static str, String)> {
    let mut headers = vec![("x-claude-code-session-id", format!("{session:016x}"))];
    if agent > 0 {
        headers.push(("x-claude-code-agent-id", format!("agent-{agent}")));
    }
    headers
}
