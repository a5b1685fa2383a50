//! The first layer of a click model: linear term, pairwise (FM) term and pooling, fused.

mod example;

use self::example::{Example, General, Single};
use super::Mlp;
use super::simd::{Level, Vectors, dispatch, each_vector, sum_vectors};

/// Smaller inputs and embedding values count as zero, so that no product of two is denormal.
const VALUE_MIN: f32 = 1e-15;

/// A run of examples, each with `fields` bags of ids and `numeric` numbers.
#[derive(Debug, Clone, Copy)]
pub struct Examples<'a> {
    /// Bags in each example.
    pub fields: usize,
    /// Numbers in each example.
    pub numeric: usize,
    /// Bag `example * fields + field` is `entries[offsets[bag]..offsets[bag + 1]]`.
    pub offsets: &'a [u32],
    /// Row numbers in [`Parameters::ids`].
    pub entries: &'a [u32],
    /// A factor for each entry; empty when all are 1.
    pub weights: &'a [f32],
    /// The numbers, example by example.
    pub numbers: &'a [f32],
}

/// Rows of `dim` embedding values and then one linear weight, or the gradients of such rows.
#[derive(Debug, Clone, Copy)]
pub struct Parameters<T> {
    /// A row for each distinct id.
    pub ids: T,
    /// A row for each numeric input.
    pub numeric: T,
}

/// A factorization machine over the entries and numbers of each example, which can also feed an [`Mlp`].
///
/// With `x` an entry's factor or a number, `v` its embedding and `w` its linear weight, the logit is the sum
/// of `x * w` plus the sum over all pairs of `x * x' * dot(v, v')`. With `dim` 0 that is a linear model.
/// The perceptron's input is each bag's sum of `x * v` over the root of its size, then the numbers.
#[derive(Debug, Clone)]
pub struct Embeddings {
    level: Level,
    dim: usize,
    l2: f32,
    /// Each example's sum of `x * v`, kept for the backward pass.
    sums: Vec<f32>,
}

/// Runs `$body` on example `$row`, compiled apart for the common case of one plain entry in every bag.
macro_rules! with_example {
    ($examples:expr, $row:expr, |$example:ident| $body:expr) => {{
        let $example = General::new($examples, $row);
        match Single::new($example) {
            Some($example) => $body,
            None => $body,
        }
    }};
}

impl Embeddings {
    /// Makes room for up to `rows` examples a call. Each entry adds `l2 * v` to its embedding's gradient.
    pub fn new(rows: usize, dim: usize, l2: f32) -> Self {
        Self::new_at(Level::best(), rows, dim, l2)
    }

    pub(super) fn new_at(level: Level, rows: usize, dim: usize, l2: f32) -> Self {
        Self { level, dim, l2, sums: vec![0.0; rows * dim] }
    }

    /// Adds the linear and pairwise terms of each example to its logit, and fills the input of `mlp`.
    pub fn forward(
        &mut self,
        examples: &Examples,
        parameters: Parameters<&[f32]>,
        mut mlp: Option<&mut Mlp>,
        logits: &mut [f32],
    ) {
        let (dim, sums) = (self.dim, self.sums.as_mut_slice());
        dispatch!(self.level, |vectors| {
            for (row, logit) in logits.iter_mut().enumerate() {
                let sum = &mut sums[row * dim..][..dim];
                let pooled = mlp.as_deref_mut().map(|mlp| mlp.input(row));
                *logit += with_example!(examples, row, |example| {
                    linear(example, parameters, dim) + pairwise(vectors, example, parameters, sum, pooled)
                });
            }
        });
    }

    /// Follows [`Self::forward`] and [`Mlp::backward`], given the loss's derivative by each logit. Adds to
    /// `gradients`, in the order of the examples.
    pub fn backward(
        &self,
        examples: &Examples,
        parameters: Parameters<&[f32]>,
        mut mlp: Option<&mut Mlp>,
        slopes: &[f32],
        mut gradients: Parameters<&mut [f32]>,
    ) {
        let Self { level, dim, l2, ref sums } = *self;
        dispatch!(level, |vectors| {
            for (row, &slope) in slopes.iter().enumerate() {
                let pooled = mlp.as_deref_mut().map(|mlp| &*mlp.input(row));
                let from = Upstream { slope, l2, sum: &sums[row * dim..][..dim], pooled };
                with_example!(examples, row, |example| {
                    linear_backward(example, slope, dim, &mut gradients);
                    pairwise_backward(vectors, example, parameters, from, &mut gradients);
                });
            }
        });
    }
}

#[inline(always)]
fn significant(value: f32) -> f32 {
    if value.abs() < VALUE_MIN { 0.0 } else { value }
}

#[inline(always)]
fn linear(example: impl Example, parameters: Parameters<&[f32]>, dim: usize) -> f32 {
    let (mut of_ids, mut of_numbers) = (0.0, 0.0);
    for entry in example.all() {
        let (row, x) = example.entry(entry);
        of_ids += x * parameters.ids[row * (dim + 1) + dim];
    }
    for (&x, row) in example.numbers().iter().zip(parameters.numeric.chunks_exact(dim + 1)) {
        of_numbers += significant(x) * row[dim];
    }
    of_ids + of_numbers
}

#[inline(always)]
fn linear_backward(example: impl Example, slope: f32, dim: usize, gradients: &mut Parameters<&mut [f32]>) {
    for entry in example.all() {
        let (row, x) = example.entry(entry);
        gradients.ids[row * (dim + 1) + dim] += x * slope;
    }
    for (&x, row) in example.numbers().iter().zip(gradients.numeric.chunks_exact_mut(dim + 1)) {
        row[dim] += significant(x) * slope;
    }
}

/// Pairs each term with the sum of those before it. That costs the same as the usual square of the sum less
/// the sum of squares, and does not cancel when one term dwarfs the rest.
#[inline(always)]
fn pairwise(
    vectors: impl Vectors,
    example: impl Example,
    parameters: Parameters<&[f32]>,
    sums: &mut [f32],
    mut pooled: Option<&mut [f32]>,
) -> f32 {
    let dim = sums.len();
    if let Some(pooled) = &mut pooled {
        for (into, &x) in pooled[example.fields() * dim..].iter_mut().zip(example.numbers()) {
            *into = significant(x);
        }
    }
    sum_vectors!(vectors, dim, |at| {
        let (mut sum, mut pairs) = (at.splat(0.0), at.splat(0.0));
        for field in 0..example.fields() {
            let (bag, mut bag_sum) = (example.bag(field), at.splat(-0.0));
            for entry in bag.clone() {
                let (row, x) = example.entry(entry);
                let term = at.shifted(row * (dim + 1)).load(parameters.ids).zero_below(VALUE_MIN) * x;
                (pairs, sum, bag_sum) = (pairs + sum * term, sum + term, bag_sum + term);
            }
            if let Some(pooled) = &mut pooled {
                at.shifted(field * dim).store(pooled, bag_sum * pooling_factor(bag.len()));
            }
        }
        for (&x, row) in example.numbers().iter().zip(parameters.numeric.chunks_exact(dim + 1)) {
            let term = at.load(row) * significant(x);
            (pairs, sum) = (pairs + sum * term, sum + term);
        }
        at.store(sums, sum);
        pairs
    })
}

/// Keeps the variance of a bag's sum the same for every size.
#[inline(always)]
fn pooling_factor(size: usize) -> f32 {
    if size <= 1 { 1.0 } else { (size as f32).sqrt().recip() }
}

/// What the gradients of one example's embeddings are made from.
#[derive(Clone, Copy)]
struct Upstream<'a> {
    slope: f32,
    l2: f32,
    sum: &'a [f32],
    /// The gradient of the perceptron's input.
    pooled: Option<&'a [f32]>,
}

#[inline(always)]
fn pairwise_backward(
    vectors: impl Vectors,
    example: impl Example,
    parameters: Parameters<&[f32]>,
    from: Upstream,
    gradients: &mut Parameters<&mut [f32]>,
) {
    let dim = from.sum.len();
    each_vector!(vectors, dim, |at| {
        let sum = at.load(from.sum);
        for field in 0..example.fields() {
            let bag = example.bag(field);
            let deep = match from.pooled {
                Some(pooled) => at.shifted(field * dim).load(pooled) * pooling_factor(bag.len()),
                None => at.splat(0.0),
            };
            for entry in bag {
                let (row, x) = example.entry(entry);
                let at = at.shifted(row * (dim + 1));
                let v = at.load(parameters.ids).zero_below(VALUE_MIN);
                at.add_to(gradients.ids, ((sum - v * x) * from.slope + deep) * x + v * from.l2);
            }
        }
        for (row, &x) in example.numbers().iter().enumerate() {
            let (at, x) = (at.shifted(row * (dim + 1)), significant(x));
            at.add_to(gradients.numeric, (sum - at.load(parameters.numeric) * x) * (from.slope * x));
        }
    });
}
