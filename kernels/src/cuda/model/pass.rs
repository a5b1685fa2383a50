//! The launches of a forward and a backward pass: `embed.cu` and `mlp.cu`.

use bytemuck::{Pod, Zeroable};

use super::architecture::Linear;
use super::group::{Groups, WARP};
use super::inputs::{ENTRIES, IDS, Inputs};
use super::memory::Work;
use super::multiply::{Operand, Product, Products};
use super::reduce::{Floats, Matrix, Reducer, Segments, Words};
use super::{Architecture, Multiplier};
use crate::cuda::{Argument, Buffer, Grid, Kernel, Module, Result, Stream};

/// Even a linear model spreads an example's entries over this many lanes.
const LANES_MIN: usize = 8;

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Layer {
    counts: Words,
    offsets: Words,
    entries: Words,
    weights: Floats,
    numbers: Floats,
    id_rows: Floats,
    numeric_rows: Floats,
    sums: Floats,
    pooled: Floats,
    rows: u32,
    fields: u32,
    numeric: u32,
    dim: u32,
}

impl Argument for Layer {}

#[derive(Debug)]
pub(super) struct Kernels {
    embed: Kernel<(Layer, u32, Floats, Floats)>,
    id_terms: Kernel<(Layer, Words, Words, Floats, f32, Floats)>,
    dense_terms: Kernel<(Layer, Floats, Floats, Floats)>,
    rectify: Kernel<(Floats, Floats, u32, u32)>,
    rectify_backward: Kernel<(Floats, Floats, u64)>,
    head: Kernel<(Floats, Floats, u32, u32, Floats)>,
    head_backward: Kernel<(Floats, Floats, Floats, u32, u32, Floats)>,
    probabilities: Kernel<(Floats, u32)>,
    loss: Kernel<(Floats, Floats, u32, Floats)>,
    reducer: Reducer,
    /// Present if there is a perceptron.
    pub(super) products: Option<Products>,
}

impl Kernels {
    pub(super) fn load(stream: &Stream, multiplier: Option<Multiplier>) -> Result<Self> {
        let embed = Module::load(&stream.device, include_str!("../../../cuda/ptx/embed.ptx"))?;
        let mlp = Module::load(&stream.device, include_str!("../../../cuda/ptx/mlp.ptx"))?;
        Ok(Self {
            embed: embed.kernel("embed_forward")?,
            id_terms: embed.kernel("embed_id_terms")?,
            dense_terms: embed.kernel("embed_dense_terms")?,
            rectify: mlp.kernel("mlp_rectify")?,
            rectify_backward: mlp.kernel("mlp_rectify_backward")?,
            head: mlp.kernel("mlp_head")?,
            head_backward: mlp.kernel("mlp_head_backward")?,
            probabilities: mlp.kernel("logistic_probabilities")?,
            loss: mlp.kernel("logistic_loss")?,
            reducer: Reducer::load(&stream.device)?,
            products: multiplier.map(|multiplier| Products::load(stream, multiplier)).transpose()?,
        })
    }
}

/// One batch's pass.
///
/// Every launch here is safe under one condition: the kernels were loaded for this stream, the buffers were
/// made for this architecture with room for the batch, and the stream has waited for the batch's upload.
pub(super) struct Pass<'a> {
    pub(super) architecture: &'a Architecture,
    pub(super) kernels: &'a Kernels,
    pub(super) stream: &'a Stream,
    pub(super) inputs: &'a Inputs,
    pub(super) groups: &'a Groups,
    pub(super) work: &'a Work,
    pub(super) rows: usize,
}

impl Pass<'_> {
    /// Leaves probabilities in `logits`.
    ///
    /// # Safety
    /// The type's condition holds.
    pub(super) unsafe fn predict(&self) -> Result<()> {
        let arguments = (self.work.logits.ptr(), self.rows as u32);
        // SAFETY: the type's condition.
        unsafe {
            self.forward()?;
            self.kernels.probabilities.launch(self.stream, Grid::covering(self.rows), arguments)
        }
    }

    /// Fills `row_gradients` and `totals`.
    ///
    /// # Safety
    /// The type's condition holds, and the batch is grouped.
    pub(super) unsafe fn train(&self) -> Result<()> {
        let Self { architecture, kernels, stream, inputs, groups, work, rows } = *self;
        let (layer, slopes, losses) = (self.layer(), work.logits.ptr(), work.losses.ptr());
        let (id_terms, counts) = (&work.id_terms.tiers[0], inputs.counts.ptr());
        let dense_terms = self.matrix(&work.dense_terms, 1 + architecture.shallow_len());
        let by_id =
            Segments { rows: counts.offset(ENTRIES), count: counts.offset(IDS), starts: groups.starts.ptr() };
        // SAFETY: as the caller promises.
        unsafe {
            self.forward()?;
            kernels.loss.launch(
                stream,
                Grid::covering(rows),
                (slopes, inputs.labels.ptr().cast(), rows as u32, losses),
            )?;
            self.perceptron_backward()?;
            let arguments =
                (layer, groups.sorted.ptr(), groups.bags.ptr(), slopes, architecture.l2, id_terms.ptr());
            kernels.id_terms.launch(stream, Grid::covering(id_terms.capacity()), arguments)?;
            kernels.reducer.segments(stream, &work.id_terms, by_id, &work.row_gradients)?;
            let arguments = (layer, slopes, losses, dense_terms.values);
            kernels.dense_terms.launch(stream, Grid::covering(dense_terms.len()), arguments)?;
            kernels.reducer.columns(stream, dense_terms, work.scratch.ptr(), work.totals.ptr())
        }
    }

    unsafe fn forward(&self) -> Result<()> {
        let Self { architecture, kernels, stream, work, rows, .. } = *self;
        let (dense, logits) = (work.dense.ptr(), work.logits.ptr());
        let lanes = architecture.dim.next_power_of_two().clamp(LANES_MIN, WARP);
        // SAFETY: the type's condition.
        unsafe {
            kernels.embed.launch(
                stream,
                Grid::covering(rows * lanes),
                (self.layer(), lanes as u32, dense, logits),
            )?;
            for (index, linear) in architecture.layers().enumerate() {
                let input = self.matrix(&work.values[index], linear.inputs);
                let output = self.matrix(&work.values[index + 1], linear.outputs);
                self.multiply(input.plain(), self.weight(linear).transposed(), output.values)?;
                let (rows, width) = (rows as u32, linear.outputs as u32);
                let arguments = (output.values, dense.offset(linear.bias), rows, width);
                kernels.rectify.launch(stream, Grid::covering(output.len()), arguments)?;
                if index + 1 == architecture.hidden.len() {
                    let arguments = (output.values, dense.offset(linear.end), rows, width, logits);
                    kernels.head.launch(stream, Grid::covering(output.rows * WARP), arguments)?;
                }
            }
        }
        Ok(())
    }

    /// Leaves the gradient of the perceptron's input in that input's place.
    unsafe fn perceptron_backward(&self) -> Result<()> {
        let Self { architecture, kernels, stream, work, rows, .. } = *self;
        let (gradient_of, scratch) =
            (|offset: usize| work.totals.ptr().offset(1 + offset), work.scratch.ptr());
        for index in (0..architecture.hidden.len()).rev() {
            let linear = architecture.layers().nth(index).expect("a layer for each width");
            let input = self.matrix(&work.values[index], linear.inputs);
            let output = self.matrix(&work.values[index + 1], linear.outputs);
            let gradient = self.matrix(&work.gradients[index], linear.outputs);
            let below = index.checked_sub(1).map_or(input.values, |below| work.gradients[below].ptr());
            let grid = Grid::covering(output.len());
            // SAFETY: the type's condition.
            unsafe {
                if index + 1 == architecture.hidden.len() {
                    let (head, width) = (work.dense.ptr().offset(linear.end), linear.outputs as u32);
                    let arguments =
                        (output.values, head, work.logits.ptr(), rows as u32, width, gradient.values);
                    kernels.head_backward.launch(stream, grid, arguments)?;
                    kernels.reducer.columns(stream, output, scratch, gradient_of(linear.end))?;
                } else {
                    kernels.rectify_backward.launch(
                        stream,
                        grid,
                        (output.values, gradient.values, output.len() as u64),
                    )?;
                }
                kernels.reducer.columns(stream, gradient, scratch, gradient_of(linear.bias))?;
                self.multiply(gradient.transposed(), input.plain(), gradient_of(linear.weight))?;
                self.multiply(gradient.plain(), self.weight(linear).plain(), below)?;
            }
        }
        Ok(())
    }

    unsafe fn multiply(&self, left: Operand, right: Operand, into: Floats) -> Result<()> {
        let Self { kernels, stream, work, .. } = *self;
        let products = kernels.products.as_ref().expect("a model with layers can multiply");
        // SAFETY: the type's condition.
        unsafe {
            products.multiply(stream, &kernels.reducer, Product { left, right, into }, work.scratch.ptr())
        }
    }

    fn matrix(&self, buffer: &Buffer<f32>, columns: usize) -> Matrix {
        Matrix { values: buffer.ptr(), rows: self.rows, columns }
    }

    fn weight(&self, linear: Linear) -> Matrix {
        Matrix {
            values: self.work.dense.ptr().offset(linear.weight),
            rows: linear.outputs,
            columns: linear.inputs,
        }
    }

    fn layer(&self) -> Layer {
        let Self { architecture, inputs, work, .. } = *self;
        Layer {
            counts: inputs.counts.ptr(),
            offsets: inputs.offsets.ptr(),
            entries: inputs.entries.ptr(),
            weights: inputs.weights.ptr().cast(),
            numbers: inputs.numbers.ptr().cast(),
            id_rows: work.rows.ptr(),
            numeric_rows: work.dense.ptr().offset(1),
            sums: work.sums.ptr(),
            pooled: work.values.first().map_or(Floats::NULL, Buffer::ptr),
            rows: self.rows as u32,
            fields: architecture.fields as u32,
            numeric: architecture.numeric as u32,
            dim: architecture.dim as u32,
        }
    }
}
