//! Times a loop, and sums up the samples.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use super::point::Point;

const NANOSECONDS_MAX: u64 = 3600 * 1_000_000_000;
const SIGNIFICANT_DIGITS: u8 = 3;

/// Keeps the samples that begin after the warm-up.
pub struct Recorder {
    nanoseconds: Histogram<u64>,
    origin: Instant,
    warm_up: u64,
    duration: u64,
    /// When the last sample of the warm-up ended. The first sample always belongs to the warm-up.
    began: Option<u64>,
    ended: u64,
    /// Operations that ended after `began`, whenever they started.
    operations: u64,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Figures {
    pub iterations: u64,
    pub min_us: f64,
    pub p50_us: f64,
    pub p99_us: f64,
    pub p999_us: f64,
    pub max_us: f64,
    pub mean_us: f64,
    pub operations_per_s: f64,
    pub mib_per_s: f64,
}

impl Recorder {
    pub fn new(duration: Duration) -> Self {
        let nanoseconds = Histogram::new_with_max(NANOSECONDS_MAX, SIGNIFICANT_DIGITS).expect("valid bounds");
        let duration = duration.as_nanos() as u64;
        let (origin, warm_up) = (Instant::now(), duration / 10);
        Self { nanoseconds, origin, warm_up, duration, began: None, ended: 0, operations: 0 }
    }

    /// Runs `operation` over and over. The clock is read once for each, as perftest does.
    #[inline]
    pub fn repeat<E>(duration: Duration, mut operation: impl FnMut() -> Result<(), E>) -> Result<Self, E> {
        let mut recorder = Self::new(duration);
        while !recorder.is_done() {
            operation()?;
            recorder.record(recorder.ended, recorder.now());
        }
        Ok(recorder)
    }

    #[inline]
    pub fn now(&self) -> u64 {
        self.origin.elapsed().as_nanos() as u64
    }

    #[inline]
    pub fn record(&mut self, started: u64, ended: u64) {
        self.ended = ended;
        let Some(began) = self.began else {
            self.began = (ended >= self.warm_up).then_some(ended);
            return;
        };
        self.operations += 1;
        if started >= began {
            self.nanoseconds.saturating_record(ended - started);
        }
    }

    #[inline]
    pub fn is_done(&self) -> bool {
        !self.nanoseconds.is_empty() && self.began.is_some_and(|began| self.ended - began >= self.duration)
    }

    pub fn figures(&self, point: &Point) -> Figures {
        let legs = if point.is_ping_pong() { 2.0 } else { 1.0 };
        let microseconds = |nanoseconds: f64| nanoseconds / legs / 1e3;
        let quantile = |quantile| microseconds(self.nanoseconds.value_at_quantile(quantile) as f64);
        let seconds = (self.ended - self.began.unwrap_or(0)) as f64 / 1e9;
        let operations_per_s = legs * self.operations as f64 / seconds;
        Figures {
            iterations: self.operations,
            min_us: microseconds(self.nanoseconds.min() as f64),
            p50_us: quantile(0.5),
            p99_us: quantile(0.99),
            p999_us: quantile(0.999),
            max_us: quantile(1.0),
            mean_us: microseconds(self.nanoseconds.mean()),
            operations_per_s,
            mib_per_s: operations_per_s * (point.bytes * point.rows) as f64 / f64::from(1 << 20),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::point::{Operation, Test};

    /// A slow first operation, then one each of 1 to 1,000 µs, back to back.
    fn recorded() -> Recorder {
        let mut recorder = Recorder::new(Duration::from_millis(500));
        let mut now = 0;
        for microseconds in [900_000].into_iter().chain(1..=1000) {
            assert!(!recorder.is_done());
            recorder.record(now, now + microseconds * 1000);
            now += microseconds * 1000;
        }
        assert!(recorder.is_done());
        recorder
    }

    fn assert_figures(operation: Operation, expected: [f64; 7]) {
        let f = recorded().figures(&Point::new(Test::Latency, operation, 1 << 20));
        let found = [f.min_us, f.p50_us, f.p99_us, f.p999_us, f.max_us, f.mean_us, f.mib_per_s];
        assert_eq!(f.iterations, 1000);
        assert!(found.iter().zip(expected).all(|(a, b)| (a / b - 1.0).abs() < 0.001), "{found:?}");
    }

    #[test]
    fn figures_leave_out_the_warm_up() {
        assert_figures(Operation::Read, [1.0, 500.0, 990.0, 999.0, 1000.0, 500.5, 1000.0 / 0.5005]);
    }

    #[test]
    fn a_write_is_half_of_its_round_trip() {
        assert_figures(Operation::Write, [0.5, 250.0, 495.0, 499.5, 500.0, 250.25, 2000.0 / 0.5005]);
    }
}
