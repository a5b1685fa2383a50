//! What a model is, apart from its parameters.

use serde::{Deserialize, Serialize};

use crate::Shape;

const DIM_MAX: usize = 1024;
const LAYERS_MAX: usize = 16;
const LAYER_WIDTH_MAX: usize = 16_384;
const DENSE_LEN_MAX: usize = 1 << 28;

/// The built-in models.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ModelKind {
    /// Logistic regression.
    Lr,
    /// A factorization machine: logistic regression plus a dot product for every pair of inputs.
    Fm,
    /// A factorization machine plus a perceptron on the same embeddings.
    #[default]
    DeepFm,
}

impl ModelKind {
    /// The model's name, as users spell it.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Lr => "lr",
            Self::Fm => "fm",
            Self::DeepFm => "deepfm",
        }
    }
}

/// A model's settings. Those that its kind has no use for are ignored.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ModelConfig {
    /// Which model.
    pub kind: ModelKind,
    /// Values in an embedding.
    pub dim: usize,
    /// The width of each layer of the perceptron.
    pub hidden: Vec<usize>,
    /// Every occurrence of an id is penalised by `l2 / 2` times its embedding's squared length.
    pub l2: f32,
    /// Embeddings start uniform between minus and plus this.
    pub init_scale: f32,
}

impl Default for ModelConfig {
    fn default() -> Self {
        Self::new(ModelKind::default())
    }
}

/// A model's settings are outside their limits.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum InvalidModel {
    /// The embedding size is out of range.
    #[error("dim is {0}, but must be from 1 to {DIM_MAX}")]
    Dim(usize),
    /// The perceptron has no layers, too many, or one whose width is out of range.
    #[error("hidden must list 1 to {LAYERS_MAX} layer widths, each from 1 to {LAYER_WIDTH_MAX}")]
    Hidden,
    /// The penalty or the initial scale is out of range.
    #[error("{0} is {1:?}, but must be from 0 to 10")]
    Amount(&'static str, f32),
    /// The dense parameters would be too many.
    #[error(
        "the model would have {0} dense parameters, above the limit of {DENSE_LEN_MAX}; \
         lower dim or hidden, or use fewer columns"
    )]
    TooLarge(usize),
}

/// One named part of the flat vector of dense parameters.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct DenseTensor {
    /// `bias`, `numeric`, `mlp.N.weight`, `mlp.N.bias` or `mlp.output`.
    pub name: String,
    /// Where it starts.
    pub offset: usize,
    /// Its row-major shape. A layer's weight is `[outputs, inputs]`.
    pub shape: Vec<usize>,
}

impl DenseTensor {
    /// Where it lies.
    pub fn range(&self) -> std::ops::Range<usize> {
        self.offset..self.offset + self.shape.iter().product::<usize>()
    }
}

impl ModelConfig {
    /// The default settings of a kind of model.
    pub fn new(kind: ModelKind) -> Self {
        Self { kind, dim: 16, hidden: vec![64, 32], l2: 0.003, init_scale: 0.01 }
    }

    /// Checks what can be checked before the data's shape is known.
    pub fn validate(&self) -> Result<(), InvalidModel> {
        if !(1..=DIM_MAX).contains(&self.dim) {
            return Err(InvalidModel::Dim(self.dim));
        }
        let widths_fit = self.hidden.iter().all(|width| (1..=LAYER_WIDTH_MAX).contains(width));
        if self.kind == ModelKind::DeepFm && !(widths_fit && (1..=LAYERS_MAX).contains(&self.hidden.len())) {
            return Err(InvalidModel::Hidden);
        }
        for (setting, value) in [("l2", self.l2), ("init_scale", self.init_scale)] {
            if !(0.0..=10.0).contains(&value) {
                return Err(InvalidModel::Amount(setting, value));
            }
        }
        Ok(())
    }

    /// Values in an embedding; logistic regression has none.
    pub(super) fn embedding_len(&self) -> usize {
        if self.kind == ModelKind::Lr { 0 } else { self.dim }
    }

    pub(super) fn mlp_inputs(&self, shape: Shape) -> usize {
        shape.fields.saturating_mul(self.dim).saturating_add(shape.numeric)
    }

    pub(super) fn dense_layout(&self, shape: Shape) -> Result<Vec<DenseTensor>, InvalidModel> {
        let (mut layout, mut len) = (Vec::new(), 0usize);
        let mut push = |name: &str, shape: &[usize]| {
            layout.push(DenseTensor { name: name.to_owned(), offset: len, shape: shape.to_vec() });
            len = len.saturating_add(shape.iter().copied().fold(1, usize::saturating_mul));
        };
        push("bias", &[1]);
        push("numeric", &[shape.numeric, self.embedding_len() + 1]);
        if self.kind == ModelKind::DeepFm {
            let mut inputs = self.mlp_inputs(shape);
            for (layer, &outputs) in self.hidden.iter().enumerate() {
                push(&format!("mlp.{layer}.weight"), &[outputs, inputs]);
                push(&format!("mlp.{layer}.bias"), &[outputs]);
                inputs = outputs;
            }
            push("mlp.output", &[1, inputs]);
        }
        if len > DENSE_LEN_MAX { Err(InvalidModel::TooLarge(len)) } else { Ok(layout) }
    }
}
