//! SGLang's session policy. A new session gets its replica from `power-of-two`.

use super::basic::PowerOfTwo;
use super::interface::{Pick, Policy};
use super::{Candidate, Sessions};
use crate::model::{Request, Rng};

impl Policy for Sessions {
    fn pick(&self, request: &Request, candidates: &[Candidate], rng: &mut Rng) -> Pick {
        PowerOfTwo {}.pick(request, candidates, rng)
    }

    fn uses_prefixes(&self) -> bool {
        false
    }

    fn goes_by_reports(&self) -> bool {
        true
    }

    fn sessions(&self) -> Option<&Sessions> {
        Some(self)
    }
}
