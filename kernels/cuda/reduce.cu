// Sums of rows, each in an order that the shapes alone decide.
#include "common.cuh"

// Rows in a block of the first tier, and blocks of the first tier in one of the second.
constexpr u32 FAN = 32;

DEVICE float sum_column(const float* matrix, u32 first, u32 end, u32 width, u32 column) {
    float sum = 0.0f;
#pragma unroll 8
    for (u32 row = first; row < end; row++) sum += matrix[(u64)row * width + column];
    return sum;
}

// Row r of `sums`, which has `runs` rows, becomes the sum of the r-th run of `run` rows.
KERNEL reduce_runs(const float* matrix, u32 rows, u32 width, u32 run, u32 runs, float* sums) {
    const u64 at = thread_in_grid();
    if (at >= (u64)runs * width) return;
    const u32 first = at / width * run;
    sums[at] = sum_column(matrix, first, min(first + run, rows), width, at % width);
}

// Sums each whole block of FAN rows. The matrix has `*len / rows_per_row` rows.
KERNEL reduce_tier(const float* matrix, const u32* len, u32 rows_per_row, u32 width, float* tier) {
    const u64 at = thread_in_grid();
    if (at >= (u64)(*len / rows_per_row / FAN) * width) return;
    const u32 first = at / width * FAN;
    tier[at] = sum_column(matrix, first, first + FAN, width, at % width);
}

// Sums the rows at both ends that fill no block, and turns the bounds into those of the blocks between.
DEVICE float sum_ends(const float* matrix, u32& first, u32& end, u32 width, u32 column) {
    const u32 head_end = min((first + FAN - 1) / FAN * FAN, end), tail = max(end / FAN * FAN, head_end);
    const float sum = sum_column(matrix, first, head_end, width, column) + sum_column(matrix, tail, end, width, column);
    first = head_end / FAN;
    end = tail / FAN;
    return sum;
}

// Row s of `sums` becomes the sum of the rows from starts[s] to starts[s + 1]. With the two tiers, a segment of
// n rows costs its threads at most 124 + n / 1024 loads, so a hot id holds nobody up.
KERNEL reduce_segments(const float* matrix, const float* tier1, const float* tier2, const u32* starts,
                       const u32* segments, u32 width, float* sums) {
    const u64 at = thread_in_grid();
    if (at >= (u64)*segments * width) return;
    const u32 segment = at / width, column = at % width;
    u32 first = starts[segment], end = starts[segment + 1];
    float sum = sum_ends(matrix, first, end, width, column);
    sum += sum_ends(tier1, first, end, width, column);
    sums[at] = sum + sum_column(tier2, first, end, width, column);
}
