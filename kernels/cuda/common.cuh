// What every kernel file starts with. NVRTC has no standard headers.
#pragma once

typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;
// Threads in a block: `Grid::BLOCK` in Rust.
constexpr u32 BLOCK = 256;

// Names are global: no two files may use the same one.
#define KERNEL extern "C" __global__ __launch_bounds__(BLOCK) void
#define DEVICE static __device__ __forceinline__

DEVICE u64 thread_in_grid() { return (u64)blockIdx.x * blockDim.x + threadIdx.x; }
DEVICE u64 threads_in_grid() { return (u64)gridDim.x * blockDim.x; }

// Gives every lane the sum over its group of `lanes` lanes, a power of two. The whole warp must call it.
template <typename T> DEVICE T sum_lanes(T value, u32 lanes = WARP) {
    for (u32 distance = lanes / 2; distance > 0; distance /= 2) {
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    }
    return value;
}
