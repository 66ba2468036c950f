//! The shim's commands. Only filters can write the ledger, so the shim has one of them pick,
//! reserve or explain for it. Such a command goes the way of a request, under an id above those
//! of Envoy's streams.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::inspect::Inspector;
use crate::inspect::route::Path;
use crate::model::messages::{CommandResult, PickRequest, RefusalReply};
use crate::model::{Dialect, Refusal, Request, RequestId, Time};
use crate::shared::reservations::Token;

/// The most commands that one worker keeps open, reservations included.
pub(crate) const MAX_OPEN_COMMANDS: usize = 100_000;

/// What an open command is doing.
#[derive(Clone, Copy)]
pub(crate) enum CommandState {
    Picking,
    Reserving {
        token: Token,
        lifetime: Duration,
    },
    Reserved {
        token: Token,
        expires: Time,
    },
    /// It counts one call of a broadcast as load on a replica.
    Occupying,
}

impl CommandState {
    pub fn of(choice: &PickRequest) -> Self {
        let reserving = choice.reservation.as_ref().and_then(|terms| {
            Some(Self::Reserving {
                token: Token::parse(terms.token.as_bytes())?,
                lifetime: Duration::from_millis(terms.lifetime_millis),
            })
        });
        reserving.unwrap_or(Self::Picking)
    }
}

#[derive(Default)]
pub(crate) struct Commands {
    pub open: usize,
    /// When each reservation expires.
    pub expiries: BTreeSet<(Time, RequestId)>,
    /// For the next report.
    pub results: Vec<CommandResult>,
}

impl Commands {
    /// Answers a command. The caller may add to the result.
    pub fn answer(&mut self, id: RequestId, refusal: Option<&Refusal>) -> &mut CommandResult {
        self.results.push_mut(CommandResult {
            id,
            refusal: refusal.map(reply),
            ..CommandResult::default()
        })
    }
}

/// The request that the caller of the admin API has described.
pub(crate) fn request_of(choice: &PickRequest) -> Request {
    let api = Path::new(choice.path.as_bytes()).api();
    let inspection = Inspector::default().inspect(api, &choice.body);
    Request {
        pool: choice.pool.clone(),
        body_bytes: choice.body.len() as u64,
        ..Request::new(api, inspection.unwrap_or_default())
    }
}

fn reply(refusal: &Refusal) -> RefusalReply {
    let headers = refusal.headers().into_iter();
    RefusalReply {
        status: refusal.status().into(),
        headers: headers.map(|(name, value)| (name.into(), value)).collect(),
        body: refusal.body(Dialect::OpenAi),
    }
}
