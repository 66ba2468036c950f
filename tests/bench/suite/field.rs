//! Who runs in a heat.

use super::figures::Figures;
use super::heat::Heat;
use crate::routers::Router;

const EAGER: &str = "--balance-abs-threshold 12 --balance-rel-threshold 1.2";
const STICKY: &str = "--balance-abs-threshold 128 --balance-rel-threshold 2";

/// A router at one setting.
#[derive(Clone, Copy, PartialEq)]
pub struct Peer {
    pub router: Router,
    pub flags: &'static str,
}

/// The first [`CALIBRATORS`] are the defaults, and a setting that balances sooner.
const PEERS: [(Router, &str); 12] = [
    (Router::EnvoyRoundRobin, ""),
    (Router::EnvoyLeastRequest, ""),
    (Router::Sglang, ""),
    (Router::Vllm, ""),
    (Router::Smg, ""),
    (Router::Sglang, EAGER),
    (Router::Vllm, EAGER),
    (
        Router::Smg,
        "--load-monitor-interval 1 --selection-accounting-ttl-ms 1000",
    ),
    (Router::Sglang, STICKY),
    (
        Router::Sglang,
        "--balance-abs-threshold 32 --cache-threshold 0.1",
    ),
    (
        Router::Sglang,
        "--balance-abs-threshold 32 --cache-threshold 0.8",
    ),
    (
        Router::Smg,
        "--load-monitor-interval 1 --balance-rel-threshold 3 --disable-worker-overload-protection",
    ),
];
const CALIBRATORS: usize = 6;

impl Peer {
    pub fn name(self) -> String {
        match self.flags {
            "" => self.router.name().into(),
            flags => format!("{} `{flags}`", self.router.name()),
        }
    }
}

pub fn everyone() -> Vec<Peer> {
    PEERS.map(|(router, flags)| Peer { router, flags }).into()
}

pub fn calibrators() -> Vec<Peer> {
    everyone()[..CALIBRATORS].into()
}

/// The `count` peers with the best mean first token in `heat`, and the best by each other figure.
pub fn finalists(heat: &Heat, count: usize) -> Vec<Peer> {
    let mut names = Vec::from_iter(heat.peers.keys().map(String::as_str));
    names.sort_by(|a, b| {
        heat.peers[*a]
            .first_token
            .mean
            .total_cmp(&heat.peers[*b].first_token.mean)
    });
    names.truncate(count);
    let others: [fn(&Figures) -> f64; 3] = [
        |figures| figures.first_token.p90,
        |figures| figures.first_token.p99,
        |figures| figures.end_to_end,
    ];
    names.extend(others.map(|figure| heat.best(figure).0));
    everyone()
        .into_iter()
        .filter(|peer| names.contains(&&*peer.name()))
        .collect()
}
