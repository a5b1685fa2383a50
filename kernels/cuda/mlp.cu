// What a perceptron with ReLU layers and one output does between its matrix products, and the loss.
#include "common.cuh"

// As in src/cpu/logistic.rs.
constexpr float SLOPE_MIN = 1e-12f;

KERNEL mlp_rectify(float* values, const float* bias, u32 rows, u32 width) {
    const u64 at = thread_in_grid();
    if (at >= (u64)rows * width) return;
    const float value = values[at] + bias[at % width];
    values[at] = value < 0.0f ? 0.0f : value;
}

KERNEL mlp_rectify_backward(const float* values, float* gradients, u64 len) {
    const u64 at = thread_in_grid();
    if (at < len && !(values[at] > 0.0f)) gradients[at] = 0.0f;
}

// A warp for each row adds the output to its logit.
KERNEL mlp_head(const float* values, const float* head, u32 rows, u32 width, float* logits) {
    const u64 row = thread_in_grid() / WARP;
    if (row >= rows) return;
    float sum = 0.0f;
    for (u32 column = threadIdx.x % WARP; column < width; column += WARP) {
        sum += values[row * width + column] * head[column];
    }
    sum = sum_lanes(sum);
    if (threadIdx.x % WARP == 0) logits[row] += sum;
}

// Writes the last layer's gradients, and replaces its values with the terms of the head's gradient.
KERNEL mlp_head_backward(float* values, const float* head, const float* slopes, u32 rows, u32 width,
                         float* gradients) {
    const u64 at = thread_in_grid();
    if (at >= (u64)rows * width) return;
    const float value = values[at], slope = slopes[at / width];
    gradients[at] = value > 0.0f ? head[at % width] * slope : 0.0f;
    values[at] = value * slope;
}

KERNEL logistic_probabilities(float* logits, u32 rows) {
    const u64 row = thread_in_grid();
    if (row < rows) logits[row] = 1.0f / (1.0f + expf(-logits[row]));
}

// Replaces each logit with the loss's derivative by it. A NaN must reach the gradients, so no fmaxf here.
KERNEL logistic_loss(float* logits, const float* labels, u32 rows, float* losses) {
    const u64 row = thread_in_grid();
    if (row >= rows) return;
    const float logit = logits[row], size = fabsf(logit);
    const float odds = expf(size > 80.0f ? -80.0f : -size), side = logit >= 0.0f ? 1.0f : 0.0f;
    losses[row] = (side - labels[row]) * logit + log1pf(odds);
    const float slope = side - labels[row] - copysignf(odds / (1.0f + odds), side - 0.5f);
    logits[row] = fabsf(slope) < SLOPE_MIN ? 0.0f : slope;
}
