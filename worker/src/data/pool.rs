//! The threads of a scan.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, ScopedJoinHandle};

use super::infer::Findings;
use super::stats::Distinct;
use super::survey::{Chunk, Surveyor, Tally};
use super::{DataError, Result};

const CHUNKS_PER_THREAD: usize = 4;

struct Checker<'scope> {
    chunks: Sender<Chunk>,
    results: Receiver<(Chunk, Result<Tally>)>,
    thread: ScopedJoinHandle<'scope, Vec<Distinct>>,
}

/// Deals chunks to threads in turn, and collects their tallies in the same order.
#[derive(Default)]
pub(super) struct Pool<'scope> {
    checkers: Vec<Checker<'scope>>,
    submitted: usize,
    collected: usize,
    tally: Tally,
    first_error: Option<DataError>,
}

impl<'scope> Pool<'scope> {
    pub fn spawn(
        &mut self,
        scope: &'scope thread::Scope<'scope, '_>,
        mut surveyor: Surveyor<'scope>,
    ) -> Result<()> {
        let ((chunks, inbox), (outbox, results)) = (channel::<Chunk>(), channel());
        let work = move || {
            for chunk in inbox {
                let tally = surveyor.survey(&chunk);
                if outbox.send((chunk, tally)).is_err() {
                    break;
                }
            }
            surveyor.distinct
        };
        let thread = thread::Builder::new().name("scan".into()).spawn_scoped(scope, work);
        let thread = thread.map_err(|error| DataError::system(format!("cannot start a thread: {error}")))?;
        self.checkers.push(Checker { chunks, results, thread });
        Ok(())
    }

    /// Takes the rows out of `chunk`, and leaves it empty for the next ones.
    pub fn submit(&mut self, chunk: &mut Chunk) {
        let busy = self.submitted - self.collected == CHUNKS_PER_THREAD * self.checkers.len();
        let (mut text, mut rows) = if busy { self.collect() } else { Default::default() };
        std::mem::swap(&mut text, &mut chunk.text);
        std::mem::swap(&mut rows, &mut chunk.rows);
        chunk.text.clear();
        chunk.rows.clear();
        let full = Chunk { file: chunk.file.clone(), layout: chunk.layout.clone(), text, rows };
        self.checkers[self.submitted % self.checkers.len()]
            .chunks
            .send(full)
            .expect("a scan thread panicked");
        self.submitted += 1;
    }

    /// Returns the chunk's buffers.
    fn collect(&mut self) -> (Vec<u8>, Vec<(usize, u64)>) {
        let checker = &self.checkers[self.collected % self.checkers.len()];
        let (chunk, tally) = checker.results.recv().expect("a scan thread panicked");
        self.collected += 1;
        match tally {
            Ok(tally) => self.tally.merge(tally),
            Err(error) => _ = self.first_error.get_or_insert(error),
        }
        (chunk.text, chunk.rows)
    }

    /// Stops the reading once a row is known to be bad; `finish` then says why.
    pub fn healthy(&self) -> Result<()> {
        self.first_error.as_ref().map_or(Ok(()), |error| Err(DataError::input(error.to_string())))
    }

    pub fn finish(mut self) -> Result<Findings> {
        while self.collected < self.submitted {
            self.collect();
        }
        let sketches = self.checkers.into_iter().map(|Checker { chunks, thread, .. }| {
            drop(chunks);
            thread.join().expect("a scan thread panicked")
        });
        let distinct = sketches.reduce(|mut all, more| {
            all.iter_mut().zip(&more).for_each(|(all, more)| all.merge(more));
            all
        });
        self.first_error
            .map_or(Ok(Findings { tally: self.tally, distinct: distinct.unwrap_or_default() }), Err)
    }
}
