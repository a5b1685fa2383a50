//! All the device memory of a step.

use super::group::Groups;
use super::inputs::Inputs;
use super::multiply::Products;
use super::reduce::{Reducer, Terms};
use super::{Architecture, Extent};
use crate::cuda::{Buffer, Device, Graph, Result};

/// Buffers for batches up to some extent. They are replaced together, along with the graph that names them.
#[derive(Debug)]
pub(super) struct Memory {
    pub(super) room: Extent,
    /// The training step for batches of so many rows.
    pub(super) graph: Option<(usize, Graph)>,
    /// The rows of the last training step.
    pub(super) trained_rows: Option<usize>,
    pub(super) inputs: Inputs,
    pub(super) groups: Groups,
    pub(super) work: Work,
}

#[derive(Debug)]
pub(super) struct Work {
    pub(super) rows: Buffer<f32>,
    pub(super) dense: Buffer<f32>,
    pub(super) row_gradients: Buffer<f32>,
    /// The loss, then the dense gradients.
    pub(super) totals: Buffer<f32>,
    /// Logits, which become slopes or probabilities.
    pub(super) logits: Buffer<f32>,
    pub(super) losses: Buffer<f32>,
    pub(super) sums: Buffer<f32>,
    /// The perceptron's input, then each layer's output.
    pub(super) values: Vec<Buffer<f32>>,
    /// The gradient of each layer's output.
    pub(super) gradients: Vec<Buffer<f32>>,
    pub(super) id_terms: Terms,
    pub(super) dense_terms: Buffer<f32>,
    pub(super) scratch: Buffer<f32>,
}

impl Memory {
    pub(super) fn new(device: &Device, architecture: &Architecture, room: Extent) -> Result<Self> {
        let floats = |len| Buffer::new(device, len);
        let per_row = |width: usize| floats(room.rows * width);
        let (width, shallow) = (architecture.row_width(), 1 + architecture.shallow_len());
        let for_layers = architecture.layers().map(|layer| {
            let for_weight = Products::scratch_len([layer.outputs, layer.inputs, room.rows]);
            for_weight.max(Reducer::scratch_len(room.rows, layer.outputs))
        });
        let input = architecture.layers().take(1).map(|layer| layer.inputs);
        let work = Work {
            rows: floats(room.ids * width)?,
            dense: floats(architecture.dense_len())?,
            row_gradients: floats(room.ids * width)?,
            totals: floats(1 + architecture.dense_len())?,
            logits: per_row(1)?,
            losses: per_row(1)?,
            sums: per_row(architecture.dim)?,
            values: input.chain(architecture.hidden.iter().copied()).map(per_row).collect::<Result<_>>()?,
            gradients: architecture.hidden.iter().copied().map(per_row).collect::<Result<_>>()?,
            id_terms: Terms::new(device, room.entries, width)?,
            dense_terms: per_row(shallow)?,
            scratch: floats(for_layers.fold(Reducer::scratch_len(room.rows, shallow), usize::max))?,
        };
        let (inputs, groups) = (Inputs::new(device, architecture, room)?, Groups::new(device, room)?);
        Ok(Self { room, graph: None, trained_rows: None, inputs, groups, work })
    }
}
