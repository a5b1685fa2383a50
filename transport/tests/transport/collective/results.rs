//! What calls compute, against plain loops.

use std::fmt::Debug;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use farpull_transport::{Element, Group, Reduction, Transport};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::on_every_rank;

const LAYOUTS: [&[u64]; 7] =
    [&[0], &[0; 2], &[0; 3], &[0; 4], &[9, 4, 9, 4, 9], &[0, 1, 2, 3, 4], &[5, 5, 1, 5, 2, 1, 5]];

/// In 4-byte elements: tiny, one swap, halved, several chunks, and a ring with a ragged second wave.
fn lengths(ranks: usize) -> [usize; 8] {
    [0, 1, ranks - 1, 1001, 16_385, 32_768 * ranks - 1, 32_768 * ranks + 1, 270_000 * ranks + 1]
}

fn value(rank: usize, index: usize) -> i32 {
    (index as i32 ^ 0x5bd1).wrapping_mul(2 * rank as i32 + 40_503)
}

pub(super) fn check_every_collective(group: &mut Group, len: usize) {
    let (rank, size) = (group.rank(), group.size());
    let input = |rank| (0..len).map(|index| value(rank, index)).collect::<Vec<_>>();
    let sum = |index| (0..size).fold(0, |sum: i32, rank| sum.wrapping_add(value(rank, index)));
    let sums: Vec<_> = (0..len).map(sum).collect();
    let context = format!("{len} elements on {group:?}");

    let mut data = input(rank);
    group.all_reduce(&mut data, Reduction::Sum).unwrap();
    assert!(data == sums, "all-reduce of {context}");

    let mut data = input(rank);
    let ours = group.reduce_scatter(&mut data, Reduction::Sum).unwrap();
    assert!(*ours == sums[group.share(len, rank)], "reduce-scatter of {context}");

    let mut data = input(rank);
    group.all_gather(&mut data).unwrap();
    let shares = (0..size).flat_map(|owner| group.share(len, owner).map(move |index| value(owner, index)));
    assert!(data.into_iter().eq(shares), "all-gather of {context}");

    for root in [0, size / 2] {
        let mut data = input(rank);
        group.broadcast(&mut data, root).unwrap();
        assert!(data == input(root), "broadcast from {root} of {context}");
    }
    group.barrier().unwrap();
}

fn check_every_layout(transport: Transport) {
    for hosts in LAYOUTS {
        on_every_rank(transport, hosts, |mut group| {
            lengths(hosts.len()).into_iter().for_each(|len| check_every_collective(&mut group, len));
        });
    }
}

#[test]
fn every_collective_over_shm() {
    check_every_layout(Transport::Shm);
}

#[test]
fn every_collective_over_tcp() {
    check_every_layout(Transport::Tcp);
}

#[test]
#[cfg(feature = "rdma")]
#[ignore = "needs an RDMA device; run lab/test"]
fn every_collective_over_rdma() {
    on_every_rank(Transport::Rdma, &[0, 1, 0], |mut group| {
        [0, 1001, 100_001].into_iter().for_each(|len| check_every_collective(&mut group, len));
    });
}

#[test]
fn float_sums_have_the_same_bits_whatever_the_rank_transport_or_timing() {
    let hosts = [0, 1, 0, 2, 1];
    let input = |rank: usize, len| {
        let mut random = SmallRng::seed_from_u64(rank as u64);
        (0..len).map(|_| random.random_range(-1.0..1.0)).collect::<Vec<f32>>()
    };
    for len in [1000, 50_001, 200_003] {
        let sums = [(Transport::Shm, 1), (Transport::Tcp, 3)].map(|(transport, late)| {
            on_every_rank(transport, &hosts, |mut group| {
                std::thread::sleep(Duration::from_millis(if group.rank() == late { 70 } else { 0 }));
                let (mut data, mut scattered) = (input(group.rank(), len), input(group.rank(), len));
                group.all_reduce(&mut data, Reduction::Sum).unwrap();
                let ours = group.reduce_scatter(&mut scattered, Reduction::Sum).unwrap();
                assert!(*ours == data[group.share(len, group.rank())]);
                data.into_iter().map(f32::to_bits).collect::<Vec<_>>()
            })
        });
        assert!(sums.iter().flatten().all(|bits| *bits == sums[0][0]), "{len} elements");
        let inputs = [0, 1, 2, 3, 4].map(|rank| input(rank, len));
        for (index, &bits) in sums[0][0].iter().enumerate() {
            let exact: f64 = inputs.iter().map(|input| f64::from(input[index])).sum();
            assert!((f64::from(f32::from_bits(bits)) - exact).abs() < 1e-6);
        }
    }
}

/// The sum, minimum and maximum of one value a rank, in enough copies to pass through vector code.
fn reduce<T: Element + Debug>(group: &mut Group, values: [T; 2]) -> [T; 3] {
    [Reduction::Sum, Reduction::Min, Reduction::Max].map(|reduction| {
        let mut data = [values[group.rank()]; 257];
        group.all_reduce(&mut data, reduction).unwrap();
        assert_eq!(bytemuck::bytes_of(&data[0]), bytemuck::bytes_of(&data[256]));
        data[0]
    })
}

#[test]
fn every_type_and_reduction_at_its_edges() {
    let nans = on_every_rank(Transport::Shm, &[0; 2], |mut group| {
        let group = &mut group;
        assert_eq!(reduce(group, [200u8, 100]), [44, 100, 200]);
        assert_eq!(reduce(group, [i32::MAX, 1]), [i32::MIN, 1, i32::MAX]);
        assert_eq!(reduce(group, [-(1i64 << 40), 1]), [1 - (1 << 40), -(1 << 40), 1]);
        assert_eq!(reduce(group, [u64::MAX, 2]), [1, 2, u64::MAX]);
        assert_eq!(reduce(group, [0.1f64, -0.7]), [0.1 - 0.7, -0.7, 0.1]);
        assert_eq!(reduce(group, [f32::INFINITY, 2.0]), [f32::INFINITY, 2.0, f32::INFINITY]);
        assert_eq!(reduce(group, [0.0f32, -0.0]).map(f32::is_sign_negative), [false, true, false]);
        let (one, other) = (f32::from_bits(0x7fc0_0001), f32::from_bits(0xffc0_0002));
        let nans = [[one, other], [one, 1.5], [-1.5, other]].map(|values| reduce(group, values));
        assert!(nans.as_flattened().iter().all(|each| each.is_nan()));
        nans.map(|results| results.map(f32::to_bits))
    });
    assert_eq!(nans[0], nans[1]);
}

#[test]
fn nobody_leaves_a_barrier_before_all_have_entered() {
    let entered = AtomicUsize::new(0);
    on_every_rank(Transport::Shm, &[0, 0, 1, 2, 1], |mut group| {
        for round in 1..=300 {
            entered.fetch_add(1, SeqCst);
            group.barrier().unwrap();
            assert!(entered.load(SeqCst) >= round * group.size());
        }
    });
}

#[test]
fn shares_are_in_rank_order_with_the_longer_first() {
    on_every_rank(Transport::Shm, &[0; 3], |group| {
        assert_eq!([0, 1, 2, 3].map(|rank| group.share(8, rank)), [0..3, 3..6, 6..8, 8..8]);
    });
}
