//! The shape of a click model, and the places of its dense parameters.

/// A factorization machine, which may feed a perceptron: what [`crate::cpu::Embeddings`] and
/// [`crate::cpu::Mlp`] compute. The dense parameters are the bias, the numeric rows, and the perceptron's.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Architecture {
    /// Bags in each example.
    pub fields: usize,
    /// Numbers in each example.
    pub numeric: usize,
    /// Values in an embedding; 0 gives a linear model.
    pub dim: usize,
    /// The width of each layer of the perceptron; empty if there is none.
    pub hidden: Vec<usize>,
    /// Each entry adds this times its embedding to that embedding's gradient.
    pub l2: f32,
}

/// One layer of the perceptron. The last three fields are offsets among the dense parameters.
#[derive(Debug, Clone, Copy)]
pub(super) struct Linear {
    pub(super) inputs: usize,
    pub(super) outputs: usize,
    pub(super) weight: usize,
    pub(super) bias: usize,
    pub(super) end: usize,
}

impl Architecture {
    pub(super) fn row_width(&self) -> usize {
        self.dim + 1
    }

    /// The bias and the numeric rows.
    pub(super) fn shallow_len(&self) -> usize {
        1 + self.numeric * self.row_width()
    }

    pub(super) fn layers(&self) -> impl Iterator<Item = Linear> {
        let first = (self.fields * self.dim + self.numeric, self.shallow_len());
        self.hidden.iter().scan(first, |next, &outputs| {
            let (inputs, weight) = *next;
            let bias = weight + outputs * inputs;
            *next = (outputs, bias + outputs);
            Some(Linear { inputs, outputs, weight, bias, end: bias + outputs })
        })
    }

    /// The output's weight follows the last layer.
    pub(super) fn dense_len(&self) -> usize {
        self.layers().last().map_or(self.shallow_len(), |last| last.end + last.outputs)
    }
}
