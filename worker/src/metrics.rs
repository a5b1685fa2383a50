//! AUC and log loss over any number of rows, in bounded memory.

use serde::{Deserialize, Serialize};

/// AUC is exact up to this many distinct probabilities. Past that, near neighbours count as ties.
const BINS_MAX: usize = 1 << 17;

/// Running metrics of predictions. Takes at most 13 MB, and under 3 MB when serialized compactly.
///
/// AUC does not depend on the order of the rows, nor on how they were split before a merge.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Metrics {
    rows: u64,
    loss: f64,
    /// Low bits of each key that are ignored: the fewest that keep the bins within their limit.
    dropped_bits: u32,
    /// Sorted and distinct only after `compact`.
    bins: Vec<Bin>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct Bin {
    key: u32,
    negatives: u64,
    positives: u64,
}

impl Metrics {
    /// Counts predictions, with their labels of 0 or 1.
    pub fn add(&mut self, probabilities: &[f32], labels: &[f32]) {
        assert_eq!(probabilities.len(), labels.len(), "one label for each probability");
        for (&probability, &label) in probabilities.iter().zip(labels) {
            let positive = label > 0.5;
            let of_label = if positive { f64::from(probability) } else { 1.0 - f64::from(probability) };
            // scikit-learn's clip for 32-bit probabilities.
            self.loss -= of_label.clamp(f32::EPSILON.into(), (1.0 - f32::EPSILON).into()).ln();
            self.push(Bin {
                key: key(probability),
                negatives: (!positive).into(),
                positives: positive.into(),
            });
        }
        self.rows += labels.len() as u64;
    }

    /// Counts all that `other` has counted.
    pub fn merge(&mut self, other: &Self) {
        self.rows += other.rows;
        self.loss += other.loss;
        self.dropped_bits = self.dropped_bits.max(other.dropped_bits);
        other.bins.iter().for_each(|&bin| self.push(bin));
    }

    /// The number of predictions counted.
    pub fn rows(&self) -> u64 {
        self.rows
    }

    /// The mean log loss; `None` without rows, and NaN if a probability was.
    pub fn log_loss(&self) -> Option<f64> {
        (self.rows > 0).then(|| self.loss / self.rows as f64)
    }

    /// The area under the ROC curve, with ties counted as half. `None` unless both classes were seen and
    /// every probability was a number.
    pub fn auc(&self) -> Option<f64> {
        let mut sorted = self.clone();
        sorted.compact();
        let (mut negatives, mut positives, mut ordered_pairs) = (0.0, 0.0, 0.0);
        for bin in &sorted.bins {
            ordered_pairs += bin.positives as f64 * (negatives + bin.negatives as f64 / 2.0);
            negatives += bin.negatives as f64;
            positives += bin.positives as f64;
        }
        (negatives > 0.0 && positives > 0.0 && !self.loss.is_nan())
            .then(|| ordered_pairs / (negatives * positives))
    }

    fn push(&mut self, bin: Bin) {
        if self.bins.len() >= 2 * BINS_MAX {
            self.compact();
        }
        self.bins.push(bin);
    }

    fn compact(&mut self) {
        self.bins.sort_unstable_by_key(|bin| bin.key);
        loop {
            let mask = u32::MAX.unbounded_shl(self.dropped_bits);
            self.bins.dedup_by(|bin, kept| {
                let tied = bin.key & mask == kept.key & mask;
                if tied {
                    kept.negatives += bin.negatives;
                    kept.positives += bin.positives;
                }
                tied
            });
            if self.bins.len() <= BINS_MAX {
                return;
            }
            self.dropped_bits += 1;
        }
    }
}

/// Rises with `probability`, roughly as its logit does, so that bins are as fine near 1 as near 0.
fn key(probability: f32) -> u32 {
    if probability > 0.5 {
        2 * 0.5f32.to_bits() - (1.0 - probability).max(0.0).to_bits()
    } else {
        probability.abs().to_bits()
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    fn of(probabilities: &[f32], labels: &[f32]) -> Metrics {
        let mut metrics = Metrics::default();
        metrics.add(probabilities, labels);
        metrics
    }

    /// The Mann-Whitney statistic, by counting the negatives below each positive.
    fn exact_auc(probabilities: &[f32], labels: &[f32]) -> f64 {
        let class =
            |label| probabilities.iter().zip(labels).filter(move |row| *row.1 == label).map(|row| *row.0);
        let mut negatives: Vec<f32> = class(0.0).collect();
        negatives.sort_by(f32::total_cmp);
        let twice_below = |p| negatives.partition_point(|&n| n < p) + negatives.partition_point(|&n| n <= p);
        class(1.0).map(twice_below).sum::<usize>() as f64 / (2 * negatives.len() * class(1.0).count()) as f64
    }

    #[test]
    fn ties_and_certainties_are_scored_as_scikit_learn_does() {
        let metrics = of(&[0.0, 0.25, 0.25, 0.5, 0.75, 1.0, 1.0], &[0.0, 1.0, 0.0, 0.0, 1.0, 1.0, 0.0]);
        assert_eq!(metrics.auc(), Some(8.0 / 12.0));
        assert!((metrics.log_loss().unwrap() - 2.656_741_6).abs() < 1e-6);
    }

    #[test]
    fn undefined_metrics_are_none() {
        assert_eq!((of(&[], &[]).auc(), of(&[], &[]).log_loss()), (None, None));
        assert_eq!(of(&[0.2, 0.7], &[1.0, 1.0]).auc(), None);
        assert_eq!(of(&[0.2, 0.7], &[0.0, 0.0]).auc(), None);
        assert_eq!(of(&[0.2, f32::NAN], &[0.0, 1.0]).auc(), None);
    }

    #[test]
    fn many_rows_stay_accurate_and_bounded_however_they_are_split() {
        let mut rng = StdRng::seed_from_u64(0);
        for (centre, spread) in [(0.0, 1e-4), (-4.0, 1.0), (8.0, 1.0), (0.0, 30.0)] {
            let labels: Vec<f32> = (0..5 * BINS_MAX).map(|_| rng.random_bool(0.3).into()).collect();
            let logit = |label: &f32| centre + spread * (label + rng.random_range(-2.0..2.0));
            let probabilities: Vec<f32> =
                labels.iter().map(logit).map(farpull_kernels::cpu::sigmoid).collect();
            let whole = of(&probabilities, &labels);
            assert!(
                (whole.auc().unwrap() - exact_auc(&probabilities, &labels)).abs() < 1e-6,
                "{centre} {spread}"
            );

            let mut merged = of(&probabilities[..1000], &labels[..1000]);
            merged.merge(&of(&probabilities[1000..], &labels[1000..]));
            assert_eq!((merged.auc(), merged.rows()), (whole.auc(), whole.rows()));
            assert!((merged.log_loss().unwrap() - whole.log_loss().unwrap()).abs() < 1e-9);
            assert!(whole.bins.len().max(merged.bins.len()) <= 2 * BINS_MAX);
        }
    }
}
