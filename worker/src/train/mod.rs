//! One worker's part in training a built-in model, and prediction from the saved result.

mod error;
mod place;
mod replica;
mod saved;
mod settings;

use std::time::{Duration, Instant};

use farpull_kernels::cuda::Exchange;
use farpull_ps::{Client, Init, Published, Pull, Push, Share, Table, TableSpec};
use farpull_transport::Group;
use serde::{Deserialize, Serialize};

pub use self::error::Error;
pub use self::place::Place;
use self::replica::Replica;
pub use self::saved::Predictor;
pub use self::settings::Settings;
use crate::Batch;
use crate::data::{Dataset, Loader, Plan};
use crate::metrics::Metrics;
use crate::models::{Engine, Model};

/// The name of the one sparse table. First values depend on it, so it can never change.
/// The name of a model's table on the shards.
pub const TABLE_NAME: &str = "embeddings";
/// The name of its dense parameters there.
pub const DENSE_NAME: &str = "dense";
/// A worker's rows in one pull of an evaluation.
const EVALUATION_ROWS: usize = 2048;

/// How far the whole job has got.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Progress {
    /// Steps applied.
    pub steps: u64,
    /// Rows in those steps, over all workers.
    pub samples: u64,
    /// The mean log loss of this epoch's rows so far, each taken before its step.
    pub loss: Option<f64>,
    /// Time in the training loop, reading included.
    pub elapsed: Duration,
}

impl Progress {
    /// The rate so far.
    pub fn samples_per_s(&self) -> f64 {
        if self.samples == 0 { 0.0 } else { self.samples as f64 / self.elapsed.as_secs_f64() }
    }
}

/// One of a job's workers. Each makes a trainer with the same settings and data.
#[derive(Debug)]
pub struct Trainer<'a> {
    client: &'a mut Client,
    settings: &'a Settings,
    data: &'a Dataset,
    place: &'a Place,
    engine: Engine,
    spec: TableSpec,
    table: Table,
    tensor: Table,
    /// The dense parameters as the last step left them.
    dense: Vec<f32>,
    /// Absent if the shards update the dense parameters.
    replica: Option<Replica>,
    progress: Progress,
}

impl<'a> Trainer<'a> {
    /// Declares the model's parameters, and waits for the other workers. With a `group` of all the workers,
    /// dense gradients go by all-reduce instead of through the shards.
    pub fn new(
        client: &'a mut Client,
        group: Option<Group>,
        settings: &'a Settings,
        data: &'a Dataset,
        place: &'a Place,
    ) -> Result<Self, Error> {
        settings.validate()?;
        place.validate(client.config().workers)?;
        let model = Model::new(settings.model.clone(), data.schema().shape())?;
        let spec = TableSpec::new(TABLE_NAME, model.row_width(), settings.optimizer)
            .with_init(Init::Uniform { scale: model.row_init_scale(), seed: settings.seed });
        let table = client.table(&spec)?;
        let dense = model.initial_dense(settings.seed);
        let tensor = client.dense(DENSE_NAME, dense.len(), settings.dense_optimizer)?;
        if client.config().rank == 0 {
            client.assign(Push::dense(tensor, &dense))?;
        }
        let engine = Engine::new(model, place.gpu)?;
        client.barrier()?;
        let replica = group.map(|group| Replica::new(group, settings.dense_optimizer, dense.len()));
        Ok(Self {
            client,
            settings,
            data,
            place,
            engine,
            spec,
            table,
            tensor,
            dense,
            replica,
            progress: Progress::default(),
        })
    }

    /// What runs the model.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// Takes every step of the job, and calls `after_step` after each.
    pub fn train(&mut self, mut after_step: impl FnMut(&Progress)) -> Result<Progress, Error> {
        let began = Instant::now();
        let Settings { batch_size, seed, epochs, shuffle, .. } = *self.settings;
        let plan = Plan { global_batch: batch_size, seed, epochs, shuffle, ..self.one_pass() };
        let mut loader = Loader::start(self.data.clone(), plan)?;
        let (rows_an_epoch, steps) = (self.data.rows(), self.settings.steps(self.data.rows()));
        let full_batch = rows_an_epoch.min(batch_size as u64);
        let (mut batch, mut next) = (Batch::default(), Batch::default());
        let (mut epoch_samples, mut epoch_loss) = (0, 0.0);

        loader.next_into(&mut batch)?;
        self.pull(&batch)?;
        for step in 1..=steps {
            if epoch_samples == rows_an_epoch {
                (epoch_samples, epoch_loss) = (0, 0.0);
            }
            // Worker 0 pads the divisor of a short last batch, so that its rows weigh no more than others.
            let padding = full_batch.saturating_sub(rows_an_epoch - epoch_samples);
            let samples = batch.rows as u64 + if plan.rank == 0 { padding } else { 0 };
            self.engine.start(&batch, &self.dense)?;
            if step == steps || !loader.next_into(&mut next)? {
                next = Batch::default();
            }
            self.engine.stage(&next)?;
            let total = self.exchange(samples, &batch.ids, &next.ids)?;
            std::mem::swap(&mut batch, &mut next);

            let samples = total.samples - padding;
            (epoch_samples, epoch_loss) = (epoch_samples + samples, epoch_loss + total.loss);
            self.progress = Progress {
                steps: step,
                samples: self.progress.samples + samples,
                loss: Some(epoch_loss / epoch_samples as f64),
                elapsed: began.elapsed(),
            };
            after_step(&self.progress);
        }
        Ok(self.progress)
    }

    /// Scores this worker's share of `data`, and creates no rows. Merge all the workers' results.
    pub fn evaluate(&mut self, data: &Dataset) -> Result<Metrics, Error> {
        let mut loader = Loader::start(data.clone(), self.one_pass())?;
        let (mut metrics, mut batch) = (Metrics::default(), Batch::default());
        let mut probabilities = Vec::new();
        while loader.next_into(&mut batch)? {
            self.pull(&batch)?;
            self.engine.predict(&batch, &self.dense, &mut probabilities)?;
            metrics.add(&probabilities, &batch.labels);
        }
        Ok(metrics)
    }

    fn one_pass(&self) -> Plan {
        let (rank, workers) = (self.client.config().rank, self.client.config().workers);
        let global_batch = EVALUATION_ROWS * workers;
        let (rank, ranks, workers) = self.place.parts(rank, workers);
        Plan { rank, workers, ranks, global_batch, seed: 0, epochs: 1, shuffle: false }
    }

    fn pull(&mut self, batch: &Batch) -> Result<(), Error> {
        self.engine.stage(batch)?;
        let rows = self.engine.exchange()?.rows;
        Ok(self.client.pull(&mut [Pull::rows(self.table, &batch.ids, rows).distinct()])?)
    }

    /// Pushes the batch's gradients, and gets the next one's parameters in the same round trip.
    fn exchange(&mut self, samples: u64, ids: &[u64], next_ids: &[u64]) -> Result<Published, Error> {
        let Exchange { loss, row_gradients, dense_gradients, rows } = self.engine.exchange()?;
        let share = Share { samples, loss };
        let push = Push::rows(self.table, ids, row_gradients).distinct();
        let pull = Pull::rows(self.table, next_ids, rows).distinct();
        let Some(replica) = &mut self.replica else {
            let pushes = [push, Push::dense(self.tensor, dense_gradients)];
            return Ok(self.client.step(
                share,
                &pushes,
                &mut [pull, Pull::dense(self.tensor, &mut self.dense)],
            )?);
        };
        replica.sum(dense_gradients)?;
        let published = self.client.step(share, &[push], &mut [pull])?;
        replica.update(published, dense_gradients, &mut self.dense);
        Ok(published)
    }
}
