//! Calls allocate nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use farpull_transport::{Reduction, Transport};

use super::on_every_rank;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it only forwards to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: as in `alloc`.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn calls_allocate_nothing() {
    for transport in [Transport::Shm, Transport::Tcp] {
        on_every_rank(transport, &[0; 3], |mut group| {
            let mut data = vec![0f32; 100_000];
            let mut allocations_in_a_round = || {
                let before = ALLOCATIONS.get();
                for len in [10, 30_000, 100_000] {
                    group.all_reduce(&mut data[..len], Reduction::Sum).unwrap();
                    group.reduce_scatter(&mut data[..len], Reduction::Max).unwrap();
                    group.all_gather(&mut data[..len]).unwrap();
                    group.broadcast(&mut data[..len], 1).unwrap();
                }
                ALLOCATIONS.get() - before
            };
            // Queues grow at first, and a stall sends a message.
            assert_eq!((0..20).map(|_| allocations_in_a_round()).min(), Some(0));
        });
    }
}
