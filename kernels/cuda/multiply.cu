// Matrix products in full single precision, for hosts without cuBLAS.
#include "common.cuh"

// A block makes SIDE by SIDE values of the product, each thread PATCH by PATCH of them.
constexpr u32 SIDE = 64;
constexpr u32 PATCH = 4;
constexpr u32 DEPTH = 16;
// Rows stay aligned for 16-byte loads, and a column spreads over the banks.
constexpr u32 PITCH = SIDE + 4;

// A factor: `outer` is the index that survives in the product, and the inner index is summed over.
struct Factor {
    const float* values;
    u32 outer;
    // Whether values that differ by one in the inner index are neighbours in memory.
    u32 inner_is_minor;
};

// Neighbouring threads read neighbouring values. What lies outside the factor is zero.
DEVICE void stage(float (*tile)[PITCH], const Factor& factor, u32 inner, u32 first_outer, u32 first, u32 end) {
#pragma unroll
    for (u32 round = 0; round < SIDE * DEPTH / BLOCK; round++) {
        const u32 at = round * BLOCK + threadIdx.x;
        const u32 along = factor.inner_is_minor ? at % DEPTH : at / SIDE;
        const u32 across = factor.inner_is_minor ? at / DEPTH : at % SIDE;
        const u64 k = first + along, outer = first_outer + across;
        const u64 index = factor.inner_is_minor ? outer * inner + k : k * factor.outer + outer;
        tile[along][across] = k < end && outer < factor.outer ? factor.values[index] : 0.0f;
    }
}

// Block (x, y) makes tile x of the y-th matrix in `products`, from the y-th `slice` values of the inner index.
KERNEL multiply_tiles(Factor left, Factor right, u32 inner, u32 slice, float* products) {
    __shared__ __align__(16) float lefts[DEPTH][PITCH];
    __shared__ __align__(16) float rights[DEPTH][PITCH];
    const u32 tiles_across = (right.outer + SIDE - 1) / SIDE;
    const u32 top = blockIdx.x / tiles_across * SIDE, side = blockIdx.x % tiles_across * SIDE;
    const u32 down = threadIdx.x / (SIDE / PATCH) * PATCH, across = threadIdx.x % (SIDE / PATCH) * PATCH;
    const u32 end = min((blockIdx.y + 1) * slice, inner);
    float sums[PATCH][PATCH] = {};
    for (u32 first = blockIdx.y * slice; first < end; first += DEPTH) {
        stage(lefts, left, inner, top, first, end);
        stage(rights, right, inner, side, first, end);
        __syncthreads();
#pragma unroll
        for (u32 k = 0; k < DEPTH; k++) {
            const float4 a = *(const float4*)&lefts[k][down], b = *(const float4*)&rights[k][across];
            const float as[PATCH] = {a.x, a.y, a.z, a.w}, bs[PATCH] = {b.x, b.y, b.z, b.w};
#pragma unroll
            for (u32 at = 0; at < PATCH * PATCH; at++) {
                sums[at / PATCH][at % PATCH] = fmaf(as[at / PATCH], bs[at % PATCH], sums[at / PATCH][at % PATCH]);
            }
        }
        __syncthreads();
    }
    float* product = products + (u64)blockIdx.y * left.outer * right.outer;
#pragma unroll
    for (u32 at = 0; at < PATCH * PATCH; at++) {
        const u32 row = top + down + at / PATCH, column = side + across + at % PATCH;
        if (row < left.outer && column < right.outer) {
            product[(u64)row * right.outer + column] = sums[at / PATCH][at % PATCH];
        }
    }
}
