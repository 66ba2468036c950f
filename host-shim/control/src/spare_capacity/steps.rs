//! Learns what makes an engine's step take longer, from the speed of interactive replies.
//!
//! A reply gets one token in each step. The time for a token is fitted, by least squares, to a fixed
//! part and to parts for the step's prefill, its requests and the cache that they read.

use warmpath_core::model::messages::ReplySample;

const TERMS: usize = 4;
/// The unit of each term: a step, and so many prefilled tokens, requests and pinned tokens. Each
/// adds a like amount to a step, so that one weight suits all priors.
const UNITS: [f64; TERMS] = [1.0, 100.0, 30.0, 100_000.0];
/// What one of each costs until replies show otherwise, in tokens of prefill.
const PRIORS: [f64; TERMS] = [128.0, 1.0, 1.0, 0.0003];
/// The priors count for this many samples.
const PRIOR_SAMPLES: f64 = 0.01;
/// Samples fade as this many newer ones come in.
const MEMORY_SAMPLES: f64 = 2000.0;
/// Each set of samples counts for at most this many.
const MAX_SAMPLES: f64 = 50.0;
/// A reply of this many tokens has half the weight of a long one.
const SHORT_TOKENS: f64 = 32.0;
/// A reply that stalled, or whose client stopped reading, counts as only this much slower than expected.
const MAX_SURPRISE: f64 = 3.0;
const SWEEPS: usize = 100;

/// The seconds that each thing adds to a step.
#[derive(Clone, Copy, Debug, Default)]
pub struct StepCosts {
    pub base: f64,
    pub prefilled_token: f64,
    request: f64,
    pinned_token: f64,
}

impl StepCosts {
    /// What decoding adds to a step.
    pub fn decoding(&self, requests: f64, pinned_tokens: f64) -> f64 {
        self.request * requests + self.pinned_token * pinned_tokens
    }
}

#[derive(Debug, Default)]
pub struct StepModel {
    /// Replies without batch work beside them, and with. Steady batch work looks like a longer fixed
    /// part, so the second kind must never push the first out.
    samples: [NormalEquations; 2],
    /// In seconds for each of the [`UNITS`].
    fitted: [f64; TERMS],
}

#[derive(Clone, Copy, Debug, Default)]
struct NormalEquations {
    products: [[f64; TERMS]; TERMS],
    targets: [f64; TERMS],
}

impl StepModel {
    pub fn add(&mut self, sample: &ReplySample, has_batch_work: bool) {
        let tokens = f64::from(sample.decoded_tokens);
        if tokens == 0.0 {
            return;
        }
        let counts = [
            1.0,
            sample.prefilled_tokens as f64 / tokens,
            sample.requests_twice as f64 / 2.0,
            sample.pinned_tokens_twice as f64 / 2.0,
        ];
        let terms: [f64; TERMS] = std::array::from_fn(|term| counts[term] / UNITS[term]);
        let seconds = (sample.decode_micros as f64 * 1e-6 / tokens)
            .min(MAX_SURPRISE * dot(&terms, &self.fitted));
        let weight = tokens / (tokens + SHORT_TOKENS);
        let kept = 1.0 - weight / MEMORY_SAMPLES;
        let sums = &mut self.samples[usize::from(has_batch_work)];
        for (row, term) in terms.into_iter().enumerate() {
            sums.targets[row] = kept * sums.targets[row] + weight * term * seconds;
            for (product, other) in sums.products[row].iter_mut().zip(terms) {
                *product = kept * *product + weight * term * other;
            }
        }
    }

    /// Carries the fit on by coordinate descent, which can keep every cost above zero.
    pub fn fit(&mut self, prefill_rate: f64) -> StepCosts {
        let priors: [f64; TERMS] =
            std::array::from_fn(|term| PRIORS[term] * UNITS[term] / prefill_rate);
        let shares = (self.samples).map(|sums| (MAX_SAMPLES / sums.products[0][0]).min(1.0));
        for term in (0..TERMS).cycle().take(SWEEPS * TERMS) {
            let mut error = PRIOR_SAMPLES * (priors[term] - self.fitted[term]);
            let mut weight = PRIOR_SAMPLES;
            for (sums, share) in self.samples.iter().zip(shares) {
                error += share * (sums.targets[term] - dot(&sums.products[term], &self.fitted));
                weight += share * sums.products[term][term];
            }
            self.fitted[term] = (self.fitted[term] + error / weight).max(priors[term] / 10.0);
        }
        let [base, prefilled_token, request, pinned_token] =
            std::array::from_fn(|term| self.fitted[term] / UNITS[term]);
        StepCosts {
            base,
            prefilled_token,
            request,
            pinned_token,
        }
    }
}

fn dot(a: &[f64; TERMS], b: &[f64; TERMS]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A reply of 100 tokens from an engine whose step is 30 ms, 50 µs a token and 0.4 ms a request.
    fn sample(prefilled_tokens: u64, requests: u64) -> ReplySample {
        ReplySample {
            decoded_tokens: 100,
            decode_micros: 100 * (30_000 + 400 * requests) + 50 * prefilled_tokens,
            prefilled_tokens,
            requests_twice: 2 * requests,
            ..ReplySample::default()
        }
    }

    fn trained() -> StepModel {
        let mut model = StepModel::default();
        for index in 0..200 {
            model.fit(10_000.0);
            model.add(&sample(index % 7 * 2000, 1 + index % 11), false);
        }
        model
    }

    #[test]
    fn replies_correct_the_priors() {
        let costs = trained().fit(10_000.0);
        let found = [costs.base, costs.prefilled_token, costs.request];
        for (found, actual) in found.into_iter().zip([30e-3, 50e-6, 400e-6]) {
            assert!((found / actual - 1.0).abs() < 0.05, "{costs:?}");
        }
    }

    #[test]
    fn a_reply_that_stalls_for_an_hour_changes_little() {
        let mut model = trained();
        let stalled = ReplySample {
            decode_micros: 3_600_000_000,
            ..sample(6000, 6)
        };
        model.add(&stalled, false);
        assert!(model.fit(10_000.0).base < 32e-3);
    }
}
