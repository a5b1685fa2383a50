//! Logistic regression, factorization machine and DeepFM, as functions of a batch and its parameters.
//!
//! Every id has one row of `[embedding, linear weight]`, and so has every numeric input, among the dense
//! parameters. [`Embeddings`] has the formulas.

mod config;
mod engine;
#[cfg(test)]
mod gpu_tests;
#[cfg(test)]
mod tests;

use std::ops::Range;

use farpull_kernels::cpu::{self, Embeddings, Examples, Mlp, Parameters};
use xxhash_rust::xxh3::xxh3_64_with_seed;

pub use self::config::{DenseTensor, InvalidModel, ModelConfig, ModelKind};
pub use self::engine::{Engine, Gpu};
use crate::{Batch, Shape};

/// Rows that go forward and backward together, few enough for their activations to stay in the L2 cache.
/// A multiple of the heights of the matrix micro-kernels, 4 and 6.
const TILE_ROWS: usize = 96;

/// The place of the global bias in the dense parameters. The numeric inputs' rows follow, then the perceptron.
const BIAS: usize = 0;

/// A model and its working memory. It holds no parameters, and allocates nothing after it is made.
#[derive(Debug, Clone)]
pub struct Model {
    config: ModelConfig,
    shape: Shape,
    layout: Vec<DenseTensor>,
    embeddings: Embeddings,
    mlp: Option<Mlp>,
}

impl Model {
    /// Makes a model for batches of `shape`.
    pub fn new(config: ModelConfig, shape: Shape) -> Result<Self, InvalidModel> {
        config.validate()?;
        let layout = config.dense_layout(shape)?;
        let embeddings = Embeddings::new(TILE_ROWS, config.embedding_len(), config.l2);
        let deep = config.kind == ModelKind::DeepFm;
        let mlp = deep.then(|| Mlp::new(TILE_ROWS, config.mlp_inputs(shape), &config.hidden));
        Ok(Self { config, shape, layout, embeddings, mlp })
    }

    /// Floats in an id's row: the embedding, then the linear weight.
    pub fn row_width(&self) -> usize {
        self.config.embedding_len() + 1
    }

    /// Every value of a new row should be uniform between minus and plus this.
    pub fn row_init_scale(&self) -> f32 {
        if self.config.kind == ModelKind::Lr { 0.0 } else { self.config.init_scale }
    }

    /// The number of dense parameters.
    pub fn dense_len(&self) -> usize {
        self.layout.last().map_or(0, |tensor| tensor.range().end)
    }

    /// The parts of the dense parameters, in order and without gaps. Some may be empty.
    pub fn dense_layout(&self) -> &[DenseTensor] {
        &self.layout
    }

    /// The first dense parameters: the same for a seed on every machine.
    ///
    /// Biases are zero, numeric rows are like new ids' rows, and weights are as in `torch.nn.Linear`.
    pub fn initial_dense(&self, seed: u64) -> Vec<f32> {
        let mut dense = Vec::with_capacity(self.dense_len());
        for tensor in &self.layout {
            let scale = match tensor.shape[..] {
                _ if tensor.name == "numeric" => self.row_init_scale(),
                [_, inputs] => (inputs as f32).sqrt().recip(),
                _ => 0.0,
            };
            dense.extend(tensor.range().map(|index| scale * uniform(seed, index)));
        }
        dense
    }

    /// Replaces `probabilities` with one for each row of `batch`. `rows` has the row of each of `batch.ids`.
    pub fn predict(&mut self, batch: &Batch, rows: &[f32], dense: &[f32], probabilities: &mut Vec<f32>) {
        let parameters = self.load(batch, rows, dense);
        probabilities.clear();
        probabilities.resize(batch.rows, dense[BIAS]);
        for tile in tiles(batch) {
            self.forward(&self.examples(batch, &tile), parameters, &mut probabilities[tile]);
        }
        probabilities.iter_mut().for_each(|logit| *logit = cpu::sigmoid(*logit));
    }

    /// Overwrites the gradients, laid out like `rows` and `dense`, and returns the batch's summed log loss.
    ///
    /// They are gradients of that sum plus the L2 penalty, so those of a batch's shares add up to the batch's.
    pub fn gradients(
        &mut self,
        batch: &Batch,
        rows: &[f32],
        dense: &[f32],
        row_gradients: &mut [f32],
        dense_gradients: &mut [f32],
    ) -> f64 {
        assert_eq!((row_gradients.len(), dense_gradients.len()), (rows.len(), dense.len()));
        let parameters = self.load(batch, rows, dense);
        let (shallow, deep) = dense_gradients.split_at_mut(self.numeric_rows().end);
        shallow.fill(0.0);
        row_gradients.fill(0.0);
        let mut loss = 0.0;
        for tile in tiles(batch) {
            let examples = self.examples(batch, &tile);
            let logits = &mut [dense[BIAS]; TILE_ROWS][..tile.len()];
            self.forward(&examples, parameters, logits);
            loss += cpu::logistic_loss(logits, &batch.labels[tile]);
            let slopes = &*logits;
            shallow[BIAS] += slopes.iter().sum::<f32>();
            if let Some(mlp) = &mut self.mlp {
                mlp.backward(slopes);
            }
            let gradients =
                Parameters { ids: &mut *row_gradients, numeric: &mut shallow[self.numeric_rows()] };
            self.embeddings.backward(&examples, parameters, self.mlp.as_mut(), slopes, gradients);
        }
        if let Some(mlp) = &self.mlp {
            mlp.store_gradients(deep);
        }
        loss
    }

    fn numeric_rows(&self) -> Range<usize> {
        BIAS + 1..BIAS + 1 + self.shape.numeric * self.row_width()
    }

    /// Gives the perceptron its parameters, and returns those of the embeddings.
    fn load<'a>(&mut self, batch: &Batch, rows: &'a [f32], dense: &'a [f32]) -> Parameters<&'a [f32]> {
        assert_eq!(rows.len(), batch.ids.len() * self.row_width(), "one row for each id of the batch");
        assert_eq!(dense.len(), self.dense_len(), "the dense parameters of this model");
        let numeric = self.numeric_rows();
        if let Some(mlp) = &mut self.mlp {
            mlp.load(&dense[numeric.end..]);
        }
        Parameters { ids: rows, numeric: &dense[numeric] }
    }

    fn examples<'a>(&self, batch: &'a Batch, tile: &Range<usize>) -> Examples<'a> {
        let Shape { fields, numeric } = self.shape;
        Examples {
            fields,
            numeric,
            offsets: &batch.offsets[tile.start * fields..],
            entries: &batch.entries,
            weights: &batch.weights,
            numbers: &batch.numeric[tile.start * numeric..],
        }
    }

    fn forward(&mut self, examples: &Examples, parameters: Parameters<&[f32]>, logits: &mut [f32]) {
        self.embeddings.forward(examples, parameters, self.mlp.as_mut(), logits);
        if let Some(mlp) = &mut self.mlp {
            mlp.forward(logits);
        }
    }
}

fn tiles(batch: &Batch) -> impl Iterator<Item = Range<usize>> {
    (0..batch.rows).step_by(TILE_ROWS).map(|start| start..batch.rows.min(start + TILE_ROWS))
}

/// A number in `[-1, 1)`. A hash, unlike a library's generator, is the same in every version.
fn uniform(seed: u64, index: usize) -> f32 {
    let bits = xxh3_64_with_seed(&(index as u64).to_le_bytes(), seed) >> 40;
    bits as f32 / (1 << 23) as f32 - 1.0
}
