use super::{Level, assert_close, levels_and_widths, random};
use crate::cpu::matrix::{Matrix, Write, multiply};
use crate::cpu::{Embeddings, Examples, Mlp, Parameters, logistic_loss};

fn matrix(seed: u64, rows: usize, columns: usize) -> Matrix {
    let mut matrix = Matrix::zeros(rows, columns);
    (0..rows).for_each(|row| matrix.row_mut(row).copy_from_slice(&random(seed + row as u64, columns)));
    matrix
}

#[test]
fn products_of_every_shape_match_three_loops() {
    for (level, columns) in levels_and_widths() {
        for (rows, depth) in (0..9).flat_map(|rows| [0, 1, 7, 17].map(|depth| (rows, depth))) {
            let (left, flipped, right) =
                (matrix(0, rows, depth), matrix(20, depth, rows), matrix(40, depth, columns));
            let mut out = matrix(60, rows + 1, columns);
            multiply(level, &mut out, Write::Replace, left.top(rows), &right);
            multiply(level, &mut out, Write::Add, flipped.top(depth).transposed(), &right);
            for row in 0..rows {
                let term = |k: usize, column: usize| {
                    (f64::from(left.row(row)[k]) + f64::from(flipped.row(k)[row]))
                        * f64::from(right.row(k)[column])
                };
                let expected: Vec<f64> =
                    (0..columns).map(|column| (0..depth).map(|k| term(k, column)).sum()).collect();
                assert_close(out.row(row), &expected, 1e-5, (level, rows, depth, columns));
            }
            assert_eq!(out.row(rows), random(60 + rows as u64, columns), "the row below is untouched");
        }
    }
}

/// Logits and then all gradients of a DeepFM, on one example of single entries and one of uneven bags.
fn deep_fm(level: Level, width: usize, weights: &[f32]) -> Vec<f32> {
    let (offsets, entries) = (&[0, 1, 2, 2, 5], &[0, 1, 2, 0, 2]);
    let examples = Examples { fields: 2, numeric: 1, offsets, entries, weights, numbers: &[0.5, -2.0] };
    let (inputs, row) = (2 * width + 1, width + 1);
    let scale = (width as f32).sqrt().recip();
    let all: Vec<f32> =
        random(1, 4 * row + 19 * (inputs + 1) + width * 21).iter().map(|x| x * scale).collect();
    let parameters = Parameters { ids: &all[..3 * row], numeric: &all[3 * row..4 * row] };
    let (mut embeddings, mut mlp) =
        (Embeddings::new_at(level, 2, width, 0.1), Mlp::new_at(level, 2, inputs, &[19, width]));

    let mut out = vec![0.0; 2 + all.len()];
    let [logits, ids, numeric, deep] = out
        .get_disjoint_mut([0..2, 2..2 + 3 * row, 2 + 3 * row..2 + 4 * row, 2 + 4 * row..2 + all.len()])
        .unwrap();
    mlp.load(&all[4 * row..]);
    embeddings.forward(&examples, parameters, Some(&mut mlp), logits);
    mlp.forward(logits);
    mlp.backward(&[0.7, -0.4]);
    embeddings.backward(&examples, parameters, Some(&mut mlp), &[0.7, -0.4], Parameters { ids, numeric });
    mlp.store_gradients(deep);
    out
}

/// The worker's tests hold the best level against the models' definitions; this ties the other levels to it.
#[test]
fn model_kernels_agree_with_scalar_code() {
    for (level, width) in levels_and_widths().filter(|(level, _)| level.name() != "scalar") {
        for weights in [&[][..], &[0.5, -1.0, 2.0, 0.0, 1.5]] {
            let expected: Vec<f64> =
                deep_fm(Level::Scalar, width, weights).into_iter().map(f64::from).collect();
            assert_close(&deep_fm(level, width, weights), &expected, 1e-5, (level, width));
        }
    }
}

#[test]
fn logistic_loss_is_right_from_zero_to_saturation() {
    let cases = [0.0, -0.0, 1e-3, -0.7, 3.0, -20.0, 95.0, -300.0].map(|logit| [(logit, 0.0), (logit, 1.0)]);
    for (logit, label) in cases.into_iter().flatten() {
        let mut slopes = [logit; 1500];
        let loss = logistic_loss(&mut slopes, &[label; 1500]) / 1500.0;
        let (logit, label) = (f64::from(logit), f64::from(label));
        assert_close(&[loss as f32], &[logit.exp().ln_1p() - label * logit], 1e-7, logit);
        assert_close(&slopes, &[1.0 / (1.0 + (-logit).exp()) - label; 1500], 1e-7, logit);
        assert!(!slopes[0].is_subnormal());
    }
    assert!(logistic_loss(&mut [f32::NAN], &[1.0]).is_nan());
}

#[test]
fn a_training_step_allocates_nothing() {
    let (offsets, entries) = (&[0, 1, 2, 2, 5], &[0, 1, 2, 0, 2]);
    let examples = Examples { fields: 2, numeric: 0, offsets, entries, weights: &[], numbers: &[] };
    let (mut embeddings, mut mlp) = (Embeddings::new(2, 64, 0.1), Mlp::new(2, 128, &[100]));
    let (rows, dense) = (random(1, 3 * 65), random(2, 100 * 130));
    let (mut row_gradients, mut dense_gradients) = (rows.clone(), dense.clone());
    let allocations = allocation_counter::measure(|| {
        let (parameters, logits) = (Parameters { ids: &rows[..], numeric: &[] }, &mut [0.0; 2]);
        mlp.load(&dense);
        embeddings.forward(&examples, parameters, Some(&mut mlp), logits);
        mlp.forward(logits);
        logistic_loss(logits, &[0.0, 1.0]);
        mlp.backward(logits);
        let gradients = Parameters { ids: &mut row_gradients[..], numeric: &mut [] };
        embeddings.backward(&examples, parameters, Some(&mut mlp), logits, gradients);
        mlp.store_gradients(&mut dense_gradients);
    });
    assert_eq!(allocations.count_total, 0);
}
