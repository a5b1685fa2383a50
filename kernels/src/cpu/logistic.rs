//! From logits to probabilities and loss.

/// Smaller slopes count as zero, which keeps denormals out of everything that is multiplied by them.
const SLOPE_MIN: f32 = 1e-12;

/// The probability that `logit` stands for.
#[inline]
pub fn sigmoid(logit: f32) -> f32 {
    1.0 / (1.0 + (-logit).exp())
}

/// Returns the summed log loss, and replaces each logit with the loss's derivative by it.
pub fn logistic_loss(logits: &mut [f32], labels: &[f32]) -> f64 {
    assert_eq!(logits.len(), labels.len(), "one label for each logit");
    let mut loss = 0.0;
    // One logarithm serves a block: each factor is at most 2, so their product cannot overflow.
    for (logits, labels) in logits.chunks_mut(512).zip(labels.chunks(512)) {
        let mut product = 1.0;
        for (logit, &label) in logits.iter_mut().zip(labels) {
            let odds = (-logit.abs()).clamp(-80.0, 0.0).exp();
            let side = f32::from(*logit >= 0.0);
            loss += f64::from((side - label) * *logit);
            product *= 1.0 + f64::from(odds);
            let slope = side - label - (odds / (1.0 + odds)).copysign(side - 0.5);
            *logit = if slope.abs() < SLOPE_MIN { 0.0 } else { slope };
        }
        loss += product.ln();
    }
    loss
}
