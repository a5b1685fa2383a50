//! The synchronous step: workers' pushes are summed in rank order, applied once, and published.

use farpull_kernels::cpu;

use super::placed::Placed;
use super::table::Update;
use crate::Error;
use crate::index::SmallIndex;
use crate::wire::piece::{REFUSES, ReplyHeader, RequestHeader};

/// One table's gradients in the open step.
#[derive(Default)]
struct Sums {
    ids: SmallIndex,
    values: Vec<f32>,
}

pub(super) struct Step {
    workers: usize,
    /// Steps closed, whether or not they changed anything.
    round: u64,
    /// The rank whose push is taken now. Later ranks' pieces wait in their inboxes.
    turn: usize,
    /// Whether that rank's share has been counted.
    has_begun: bool,
    samples: u64,
    loss: f64,
    refused_by: Option<usize>,
    sums: Vec<Sums>,
    /// The outcome of the last step that closed.
    pub(super) published: ReplyHeader,
}

impl Step {
    pub(super) fn new(workers: usize) -> Self {
        let published = ReplyHeader::default();
        Self {
            workers,
            round: 0,
            turn: 0,
            has_begun: false,
            samples: 0,
            loss: 0.0,
            refused_by: None,
            sums: Vec::new(),
            published,
        }
    }

    pub(super) fn round(&self) -> u64 {
        self.round
    }

    pub(super) fn turn(&self) -> usize {
        self.turn
    }

    /// Takes note of a piece of the current rank's push, before its gradients.
    pub(super) fn count(&mut self, header: &RequestHeader) {
        if !std::mem::replace(&mut self.has_begun, true) {
            self.samples = self.samples.saturating_add(header.samples);
            self.loss += header.loss;
            self.refused_by = self.refused_by.or((header.flags & REFUSES != 0).then_some(self.turn));
        }
    }

    /// What closing the step now would do.
    fn update(&self) -> Option<Update> {
        let applies = self.refused_by.is_none() && self.samples > 0;
        applies.then(|| Update { step: self.published.step + 1, scale: (self.samples as f64).recip() as f32 })
    }

    pub(super) fn add(
        &mut self,
        number: usize,
        table: &mut Placed,
        ids: &[u64],
        gradients: &[f32],
    ) -> Result<(), Error> {
        if self.sums.len() <= number {
            self.sums.resize_with(number + 1, Sums::default);
        }
        // With the last rank every verdict and the divisor are known, and all workers have finished reading.
        // So gradients that need no summing are applied from where they lie.
        if self.turn + 1 == self.workers && self.sums[number].values.is_empty() {
            return self.update().map_or(Ok(()), |update| table.apply(update, ids, gradients));
        }
        let (sums, dim) = (&mut self.sums[number], table.dim());
        sums.ids.reserve(ids.len());
        for (&id, gradient) in ids.iter().zip(gradients.chunks_exact(dim)) {
            match sums.ids.number(id) {
                (_, true) => sums.values.extend_from_slice(gradient),
                (row, false) => cpu::add(&mut sums.values[row * dim..][..dim], gradient),
            }
        }
        Ok(())
    }

    /// Ends the current rank's push. After the last, applies and publishes the step.
    pub(super) fn pass_turn(&mut self, tables: &mut [Placed]) -> Result<(), Error> {
        (self.turn, self.has_begun) = (self.turn + 1, false);
        if self.turn < self.workers {
            return Ok(());
        }
        let update = self.update();
        for (sums, table) in self.sums.iter_mut().zip(tables) {
            if let Some(update) = update {
                table.apply(update, sums.ids.ids(), &sums.values)?;
                table.settle(update)?;
            }
            sums.ids.clear();
            sums.values.clear();
        }
        self.published = ReplyHeader {
            step: update.map_or(self.published.step, |update| update.step),
            samples: std::mem::take(&mut self.samples),
            loss: std::mem::take(&mut self.loss),
            refused_by: self.refused_by.take().map_or(0, |rank| rank as u32 + 1),
            ..ReplyHeader::default()
        };
        (self.round, self.turn) = (self.round + 1, 0);
        Ok(())
    }
}
