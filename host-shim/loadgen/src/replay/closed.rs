//! A closed loop: the [`Users`] on the real clock, each with a connection of its own.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::mpsc::{self, UnboundedSender};
use tokio::task::JoinSet;
use tokio::time::{sleep_until, timeout};

use super::body::Texts;
use super::client::Client;
use super::options::ReplayOptions;
use super::progress::Progress;
use super::reply::Reply;
use crate::{Attempt, ClosedLoop, Error, Failure, HEADERS_TIMEOUT, TurnSample, Users};

/// Runs a closed loop, and returns the turns for [`ClosedLoop::report`].
///
/// The users are shared out among `options.url` and `others`. Replies are always streamed. Fails
/// only if the run cannot start. The turns that are under way at its end are cancelled.
pub async fn replay_users(
    settings: &ClosedLoop,
    options: &ReplayOptions,
    others: &[String],
) -> Result<Vec<TurnSample>, Error> {
    let mut users = Users::new(settings)?;
    let options = ReplayOptions {
        stream: true,
        ..options.clone()
    };
    let servers = Client::connect_each(&options, others).await?;
    let servers = servers.iter().cycle().take(settings.users);
    let mut clients = servers
        .map(UserClient::new)
        .collect::<Result<Vec<_>, _>>()?;

    let (origin, scale) = (Instant::now(), options.time_scale);
    let fleet_time = |at: Instant| at.duration_since(origin).mul_f64(scale);
    let (sender, mut events) = mpsc::unbounded_channel::<Notice>();
    let mut in_flight = JoinSet::new();
    let total = settings.duration.as_secs();
    let mut progress = Progress::new(total as usize);
    loop {
        let deadline = users.next_deadline().unwrap_or(settings.duration);
        tokio::select! {
            // Replies come first, so that none that ended within the run is left unread.
            biased;
            Some((attempt, at, event)) = events.recv() => match event {
                Event::FirstToken => users.first_token(attempt.turn, fleet_time(at)),
                Event::End(reply) => {
                    // A model that only reasoned leaves nothing to quote.
                    if let Ok(Reply { text, .. }) = &reply && !text.is_empty() {
                        clients[attempt.user].texts.set(attempt.reply, text);
                    }
                    users.end(attempt.turn, fleet_time(at), reply.map(|reply| reply.tokens));
                }
            },
            Some(_) = in_flight.join_next() => {}
            () = progress.due(), if options.progress => {
                let (now, turns) = (fleet_time(Instant::now()).as_secs(), users.samples().len());
                let in_flight = in_flight.len();
                progress.show(now as usize, format!("{now}/{total} s, {in_flight} in flight, {turns} turns measured"));
            }
            () = sleep_until((origin + deadline.div_f64(scale)).into()) => {
                let now = fleet_time(Instant::now());
                if now >= settings.duration {
                    return Ok(users.finish());
                }
                while let Some(attempt) = users.poll(now) {
                    let user = &mut clients[attempt.user];
                    let (body, patience) = (user.encode(&attempt), HEADERS_TIMEOUT.div_f64(scale));
                    in_flight.spawn(send(user.client.clone(), attempt, body, patience, sender.clone()));
                }
            }
        }
    }
}

/// One user's connection, and the text of its present conversation.
struct UserClient {
    client: Arc<Client>,
    session: u64,
    texts: Texts,
}

impl UserClient {
    fn new(server: &Client) -> Result<Self, Error> {
        Ok(Self {
            client: Arc::new(server.for_one_user()?),
            session: 0,
            texts: Texts::default(),
        })
    }

    fn encode(&mut self, attempt: &Attempt) -> Vec<u8> {
        if self.session != attempt.agent.session {
            (self.session, self.texts) = (attempt.agent.session, Texts::default());
        }
        self.client.encode(&attempt.request, &mut self.texts)
    }
}

/// What happened to a try, and when.
type Notice = (Arc<Attempt>, Instant, Event);

enum Event {
    FirstToken,
    End(Result<Reply, Failure>),
}

async fn send(
    client: Arc<Client>,
    attempt: Attempt,
    body: Vec<u8>,
    patience: Duration,
    events: UnboundedSender<Notice>,
) {
    let attempt = Arc::new(attempt);
    // The receiver is gone only once the run is over.
    let notify = |at, event| drop(events.send((attempt.clone(), at, event)));
    let exchange = async {
        let response = timeout(patience, client.send(body, &attempt.headers)).await;
        let response = response.map_err(|_| Failure::no_headers(HEADERS_TIMEOUT))??;
        let reply = client.read(response, |at| notify(at, Event::FirstToken));
        client.in_time(reply).await
    };
    let reply = exchange.await;
    notify(Instant::now(), Event::End(reply));
}
