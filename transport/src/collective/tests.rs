//! The schedules alone, for more ranks and bytes than a test could really move.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use super::Reduction;
use super::call::Collective;
use super::schedule::{Action, CHUNK_BYTES, CHUNKS_AHEAD, Schedule};
use super::topology::Topology;

type Step = (Action, usize, Range<usize>);

const ALL_REDUCE: Collective = Collective::AllReduce(Reduction::Sum);

fn steps(topology: &Topology, collective: Collective, len: usize) -> Vec<Step> {
    let mut steps = Vec::new();
    let step = |action, peer, range| {
        steps.push((action, peer, range));
        Ok::<_, ()>(())
    };
    Schedule { topology, len, element_bytes: 4, step }.run(collective).unwrap();
    steps
}

/// Runs all ranks over narrow pipes, following the byte at `watched`. Returns whose values each rank ends
/// with there, as a count for each rank.
fn simulate(hosts: &[u64], collective: Collective, len: usize, watched: usize) -> Vec<Vec<u8>> {
    let size = hosts.len();
    let plan = |rank| {
        let topology = Topology::new(rank, hosts);
        let (steps, neighbours) = (steps(&topology, collective, len), topology.neighbours());
        assert!(steps.iter().all(|(_, peer, range)| neighbours.contains(peer) && range.len() <= CHUNK_BYTES));
        VecDeque::from(steps)
    };
    let mut plans: Vec<_> = (0..size).map(plan).collect();
    let mut values: Vec<Vec<_>> =
        (0..size).map(|rank| (0..size).map(|of| u8::from(of == rank)).collect()).collect();
    let mut heard = values.clone();
    let mut pipes = HashMap::<_, VecDeque<_>>::new();
    while plans.iter().any(|plan| !plan.is_empty()) {
        let mut moved = false;
        for (rank, plan) in plans.iter_mut().enumerate() {
            while let Some((action, peer, range)) = plan.front().cloned() {
                let pipe = pipes
                    .entry(if action == Action::Send { (rank, peer) } else { (peer, rank) })
                    .or_default();
                if action == Action::Send && pipe.len() <= CHUNKS_AHEAD {
                    pipe.push_back((range, values[rank].clone(), heard[rank].clone()));
                } else if action != Action::Send
                    && let Some((sent, value, news)) = pipe.pop_front()
                {
                    assert_eq!(sent, range);
                    heard[rank].iter_mut().zip(news).for_each(|(ours, theirs)| *ours |= theirs);
                    for (ours, theirs) in
                        values[rank].iter_mut().zip(value).filter(|_| range.contains(&watched))
                    {
                        *ours = theirs + if action == Action::Combine { *ours } else { 0 };
                    }
                } else {
                    break;
                }
                moved = plan.pop_front().is_some();
            }
        }
        assert!(moved, "{collective:?} of {len} deadlocks on {hosts:?}");
    }
    assert!(pipes.values().all(VecDeque::is_empty));
    assert!(heard.concat().iter().all(|&heard| heard == 1), "a rank could finish unaware of a disagreement");
    values
}

fn assert_counted_once(hosts: &[u64], len: usize, watched: usize) {
    let values = simulate(hosts, ALL_REDUCE, len, watched).concat();
    assert!(values.iter().all(|&count| count == 1), "byte {watched} of {len} elements on {hosts:?}");
}

#[test]
fn every_schedule_ends_and_hears_from_every_rank() {
    for (size, host_count) in (1..=13).flat_map(|size| [1, 2, 3, 6].map(|hosts| (size, hosts))) {
        let hosts: Vec<u64> = (0..size).map(|rank| rank * rank % host_count).collect();
        for len in [1, 20_001, 32_768 * hosts.len() - 1, 300_000 * hosts.len() + 1] {
            assert_counted_once(&hosts, len, 4 * len - 1);
            let (scatter, root) = (Collective::ReduceScatter(Reduction::Sum), hosts.len() / 2);
            for collective in
                [Collective::Barrier, Collective::AllGather, scatter, Collective::Broadcast { root }]
            {
                simulate(&hosts, collective, len, 0);
            }
        }
    }
}

#[test]
fn five_gibibytes_are_reduced_at_both_ends_and_beside_the_32_bit_limits() {
    let len = (5 << 28) + 3;
    for watched in [0, (1 << 31) - 1, 1 << 31, (1 << 32) - 1, 1 << 32, 4 * len - 1] {
        assert_counted_once(&[0; 3], len, watched);
    }
}

#[test]
fn a_thousand_ranks_have_a_dozen_neighbours_each() {
    for ranks_per_host in [1, 8, 1024] {
        let hosts: Vec<u64> = (0..1024).map(|rank| rank / ranks_per_host).collect();
        let neighbours: Vec<_> = (0..1024).map(|rank| Topology::new(rank, &hosts).neighbours()).collect();
        for (rank, ours) in neighbours.iter().enumerate() {
            assert!(ours.len() <= 12 && ours.iter().all(|&other| neighbours[other].contains(&rank)));
        }
        assert_counted_once(&hosts, 100_000, 399_999);
    }
}

#[test]
fn one_rank_of_each_host_sends_to_other_hosts() {
    let hosts: Vec<u64> = (0..12).map(|rank| rank % 3).collect();
    for len in [10, 100_000, 10_000_000] {
        let leaves_host = |&rank: &usize| {
            let steps = steps(&Topology::new(rank, &hosts), ALL_REDUCE, len);
            steps.iter().any(|&(action, peer, _)| action == Action::Send && hosts[peer] != hosts[rank])
        };
        assert_eq!((0..12).filter(leaves_host).count(), 3);
    }
}
