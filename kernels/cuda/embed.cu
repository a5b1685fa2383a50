// The first layer of a click model: linear term, pairwise term and pooling. src/cpu/embed has the formulas.
#include "common.cuh"

constexpr float VALUE_MIN = 1e-15f;

// What differs from batch to batch is read from memory, so that one graph serves them all.
struct Counts {
    u32 entries;
    u32 ids;
    u32 weighted;
};

struct Layer {
    const Counts* counts;
    const u32* offsets;
    const u32* entries;
    const float* weights;
    const float* numbers;
    // `dim + 1` values for each id, and for each numeric input.
    const float* id_rows;
    const float* numeric_rows;
    // Each example's sum of x * v.
    float* sums;
    // The perceptron's input, and later its gradient. Null without a perceptron.
    float* pooled;
    u32 rows;
    u32 fields;
    u32 numeric;
    u32 dim;
};

DEVICE float significant(float value) { return fabsf(value) < VALUE_MIN ? 0.0f : value; }
DEVICE float pooling_factor(u32 size) { return size <= 1 ? 1.0f : 1.0f / sqrtf((float)size); }
DEVICE float factor_of(const Layer& layer, u32 entry) {
    return layer.counts->weighted ? significant(layer.weights[entry]) : 1.0f;
}
DEVICE float value_of(const Layer& layer, u32 entry, u32 column) {
    return layer.id_rows[(u64)layer.entries[entry] * (layer.dim + 1) + column];
}
DEVICE float number_of(const Layer& layer, u64 row, u32 input) {
    return significant(layer.numbers[row * layer.numeric + input]);
}
DEVICE float& pooled_at(const Layer& layer, u64 row, u32 field, u32 column) {
    return layer.pooled[row * ((u64)layer.fields * layer.dim + layer.numeric) + (u64)field * layer.dim + column];
}

// This lane's part of an example's linear term.
DEVICE float linear(const Layer& layer, u64 row, u32 lane, u32 lanes) {
    float sum = 0.0f;
    const u32 end = layer.offsets[(row + 1) * layer.fields];
    for (u32 entry = layer.offsets[row * layer.fields] + lane; entry < end; entry += lanes) {
        sum += factor_of(layer, entry) * value_of(layer, entry, layer.dim);
    }
    for (u32 input = lane; input < layer.numeric; input += lanes) {
        const float x = number_of(layer, row, input);
        sum += x * layer.numeric_rows[(u64)input * (layer.dim + 1) + layer.dim];
        if (layer.pooled) pooled_at(layer, row, layer.fields, input) = x;
    }
    return sum;
}

// One column's part of an example's pairwise term.
DEVICE float pairwise(const Layer& layer, u64 row, u32 column) {
    float sum = 0.0f, pairs = 0.0f;
    for (u32 field = 0; field < layer.fields; field++) {
        const u32* bag = layer.offsets + row * layer.fields + field;
        const u32 first = bag[0], end = bag[1];
        float bag_sum = 0.0f;
        for (u32 entry = first; entry < end; entry++) {
            const float term = significant(value_of(layer, entry, column)) * factor_of(layer, entry);
            pairs += sum * term;
            sum += term;
            bag_sum += term;
        }
        if (layer.pooled) pooled_at(layer, row, field, column) = bag_sum * pooling_factor(end - first);
    }
    for (u32 input = 0; input < layer.numeric; input++) {
        const float term = layer.numeric_rows[(u64)input * (layer.dim + 1) + column] * number_of(layer, row, input);
        pairs += sum * term;
        sum += term;
    }
    layer.sums[row * layer.dim + column] = sum;
    return pairs;
}

// `lanes` lanes, a power of two up to a warp, share an example.
KERNEL embed_forward(Layer layer, u32 lanes, const float* bias, float* logits) {
    const u64 row = thread_in_grid() / lanes;
    const u32 lane = threadIdx.x % lanes;
    float logit = 0.0f;
    if (row < layer.rows) {
        logit = linear(layer, row, lane, lanes);
        for (u32 column = lane; column < layer.dim; column += lanes) logit += pairwise(layer, row, column);
    }
    logit = sum_lanes(logit, lanes);
    if (row < layer.rows && lane == 0) logits[row] = *bias + logit;
}

// Writes what each entry adds to its id's gradient, in the order of `sorted`.
KERNEL embed_id_terms(Layer layer, const u32* sorted, const u32* bag_at, const float* slopes, float l2,
                      float* terms) {
    const u64 at = thread_in_grid();
    if (at >= (u64)layer.counts->entries * (layer.dim + 1)) return;
    const u32 position = at / (layer.dim + 1), column = at % (layer.dim + 1);
    const u32 entry = sorted[position], bag = bag_at[position], row = bag / layer.fields;
    const float x = factor_of(layer, entry), slope = slopes[row];
    if (column == layer.dim) {
        terms[at] = x * slope;
        return;
    }
    const float v = significant(value_of(layer, entry, column));
    const float factor = pooling_factor(layer.offsets[bag + 1] - layer.offsets[bag]);
    const float deep = layer.pooled ? pooled_at(layer, row, bag % layer.fields, column) * factor : 0.0f;
    terms[at] = ((layer.sums[(u64)row * layer.dim + column] - v * x) * slope + deep) * x + v * l2;
}

// Writes a row for each example: its loss, then what it adds to the gradients of the bias and the numeric rows.
KERNEL embed_dense_terms(Layer layer, const float* slopes, const float* losses, float* terms) {
    const u32 width = 2 + layer.numeric * (layer.dim + 1);
    const u64 at = thread_in_grid(), row = at / width;
    if (row >= layer.rows) return;
    const u32 place = at % width;
    if (place < 2) {
        terms[at] = place == 0 ? losses[row] : slopes[row];
        return;
    }
    const u32 column = (place - 2) % (layer.dim + 1);
    const float x = number_of(layer, row, (place - 2) / (layer.dim + 1));
    const float others = column == layer.dim ? 1.0f : layer.sums[row * layer.dim + column] - layer.numeric_rows[place - 2] * x;
    terms[at] = others * (slopes[row] * x);
}
