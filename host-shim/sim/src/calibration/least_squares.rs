//! Non-negative least squares for a few unknowns, by coordinate descent on the normal equations.

const MAX_SWEEPS: usize = 20_000;
/// A sweep that explains less than this share of the targets' squares is the last.
const TOLERANCE: f64 = 1e-16;

/// The `x` without a negative entry that minimises the sum of `weight × (terms · x − target)²`.
/// Each row is `(terms, target, weight)`.
pub fn solve<const N: usize>(rows: impl Iterator<Item = ([f64; N], f64, f64)>) -> [f64; N] {
    let (mut products, mut targets, mut squares) = ([[0.0; N]; N], [0.0; N], 0.0);
    for (terms, target, weight) in rows {
        squares += weight * target * target;
        for (row, term) in terms.into_iter().enumerate() {
            targets[row] += weight * term * target;
            for (product, other) in products[row].iter_mut().zip(terms) {
                *product += weight * term * other;
            }
        }
    }
    let mut x = [0.0; N];
    for _ in 0..MAX_SWEEPS {
        let mut explained = 0.0;
        for term in (0..N).filter(|&term| products[term][term] > 0.0) {
            let change = (targets[term] - dot(&products[term], &x)) / products[term][term];
            let change = change.max(-x[term]);
            x[term] += change;
            explained += change * change * products[term][term];
        }
        if explained <= TOLERANCE * squares {
            break;
        }
    }
    x
}

pub fn dot<const N: usize>(a: &[f64; N], b: &[f64; N]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(points: [(f64, f64); 3]) -> [f64; 3] {
        let rows = points.into_iter().map(|(x, y)| ([1.0, x, 0.0], y, 1.0));
        solve(rows).map(|it| (it * 1e4).round() / 1e4)
    }

    #[test]
    fn an_exact_line_is_found_and_an_unused_term_is_zero() {
        assert_eq!(line([(1.0, 5.0), (2.0, 7.0), (9.0, 21.0)]), [3.0, 2.0, 0.0]);
    }

    #[test]
    fn a_falling_line_becomes_the_mean() {
        assert_eq!(line([(1.0, 6.0), (2.0, 4.0), (3.0, 2.0)]), [4.0, 0.0, 0.0]);
    }
}
