// Groups a batch's entries by id with a stable radix sort, so that each id's gradient has one order of summation.
// A pass sorts by one byte: count, scan, scatter. Each warp takes one tile of entries.
#include "common.cuh"

constexpr u32 DIGITS = BLOCK;
constexpr u32 TILE = 512;

struct Pass {
    const u32* keys;
    // The entries as the last pass left them; null before the first.
    const u32* order;
    // For each digit, a number for each tile.
    u32* counts;
    // A number for each digit.
    u32* totals;
    u32 len;
    u32 tiles;
    u32 shift;
    u32 padding;
};

DEVICE u32 entry_at(const Pass& pass, u64 position) { return pass.order ? pass.order[position] : (u32)position; }
DEVICE u32 digit_of(const Pass& pass, u32 entry) { return (pass.keys[entry] >> pass.shift) % DIGITS; }

KERNEL group_count(Pass pass) {
    __shared__ u32 counters[BLOCK / WARP][DIGITS];
    u32* mine = counters[threadIdx.x / WARP];
    const u64 tile = thread_in_grid() / WARP;
    const u32 lane = threadIdx.x % WARP;
    if (tile >= pass.tiles) return;
    for (u32 digit = lane; digit < DIGITS; digit += WARP) mine[digit] = 0;
    __syncwarp();
    const u64 end = min((tile + 1) * TILE, (u64)pass.len);
    for (u64 position = tile * TILE + lane; position < end; position += WARP) {
        atomicAdd(&mine[digit_of(pass, entry_at(pass, position))], 1u);
    }
    __syncwarp();
    for (u32 digit = lane; digit < DIGITS; digit += WARP) pass.counts[(u64)digit * pass.tiles + tile] = mine[digit];
}

// A warp for each digit replaces each count with the sum of those before it.
KERNEL group_scan(Pass pass) {
    const u32 digit = thread_in_grid() / WARP, lane = threadIdx.x % WARP;
    u32* counts = pass.counts + (u64)digit * pass.tiles;
    u32 before = 0;
    for (u32 first = 0; first < pass.tiles; first += WARP) {
        const bool present = first + lane < pass.tiles;
        const u32 count = present ? counts[first + lane] : 0;
        u32 sum = count;
        for (u32 distance = 1; distance < WARP; distance *= 2) {
            const u32 below = __shfl_up_sync(ALL_LANES, sum, distance);
            if (lane >= distance) sum += below;
        }
        if (present) counts[first + lane] = before + sum - count;
        before += __shfl_sync(ALL_LANES, sum, WARP - 1);
    }
    if (lane == 0) pass.totals[digit] = before;
}

KERNEL group_scatter(Pass pass, u32* sorted) {
    __shared__ u32 firsts[DIGITS];
    __shared__ u32 cursors[BLOCK / WARP][DIGITS];
    u32 first = 0;
    for (u32 digit = 0; digit < threadIdx.x; digit++) first += pass.totals[digit];
    firsts[threadIdx.x] = first;
    __syncthreads();

    u32* next = cursors[threadIdx.x / WARP];
    const u64 tile = thread_in_grid() / WARP;
    const u32 lane = threadIdx.x % WARP;
    if (tile >= pass.tiles) return;
    for (u32 digit = lane; digit < DIGITS; digit += WARP) {
        next[digit] = firsts[digit] + pass.counts[(u64)digit * pass.tiles + tile];
    }
    __syncwarp();
    const u64 end = min((tile + 1) * TILE, (u64)pass.len);
    for (u64 start = tile * TILE; start < end; start += WARP) {
        const bool present = start + lane < end;
        const u32 entry = present ? entry_at(pass, start + lane) : 0;
        const u32 digit = present ? digit_of(pass, entry) : DIGITS;
        const u32 peers = __match_any_sync(ALL_LANES, digit);
        const u32 rank = __popc(peers & ((1u << lane) - 1));
        if (present) sorted[next[digit] + rank] = entry;
        __syncwarp();
        if (present && rank == 0) next[digit] += __popc(peers);
        __syncwarp();
    }
}

// starts[id], for each id up to and including `ids`, is the first position whose key is no smaller.
KERNEL group_starts(const u32* keys, const u32* sorted, u32 len, u32 ids, u32* starts) {
    const u64 id = thread_in_grid();
    if (id > ids) return;
    u32 low = 0, high = len;
    while (low < high) {
        const u32 middle = low + (high - low) / 2;
        if (keys[sorted[middle]] < id) low = middle + 1;
        else high = middle;
    }
    starts[id] = low;
}

// Finds the bag of the entry at each position.
KERNEL group_bags(const u32* offsets, u32 bags, const u32* sorted, u32 len, u32* bag_at) {
    if (thread_in_grid() >= len) return;
    const u32 entry = sorted[thread_in_grid()];
    u32 low = 0, high = bags;
    while (low < high) {
        const u32 middle = low + (high - low) / 2;
        if (offsets[middle + 1] <= entry) low = middle + 1;
        else high = middle;
    }
    bag_at[thread_in_grid()] = low;
}
