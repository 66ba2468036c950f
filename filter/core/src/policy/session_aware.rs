//! SGLang's session policy. A new session gets its replica from a policy that goes by load.

use super::basic::{LeastRequest, PowerOfTwo};
use super::interface::{Pick, Policy};
use super::sessions::NewSessionPolicy;
use super::{Candidate, Sessions};
use crate::model::{Request, Rng};

impl Policy for Sessions {
    fn pick(&self, request: &Request, candidates: &[Candidate], rng: &mut Rng) -> Pick {
        match self.new_session_policy {
            NewSessionPolicy::PowerOfTwo => PowerOfTwo {}.pick(request, candidates, rng),
            NewSessionPolicy::LeastRequest => LeastRequest {}.pick(request, candidates, rng),
        }
    }

    fn uses_prefixes(&self) -> bool {
        false
    }

    fn goes_by_reports(&self) -> bool {
        self.new_session_policy == NewSessionPolicy::PowerOfTwo
    }

    fn sessions(&self) -> Option<&Sessions> {
        Some(self)
    }
}
