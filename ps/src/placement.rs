//! Which owner holds which row. An owner is one thread of one shard.
//!
//! A dense tensor is a table too: its rows are consecutive blocks, and their ids are the blocks' numbers.

use serde::{Deserialize, Serialize};

use crate::hash::mix;

/// Fixed, so that a partition holds the same ids however many shards there are.
pub(crate) const PARTITIONS: usize = 4096;
const DENSE_BLOCK_FLOATS: usize = 1024;

/// How a dense tensor is cut and dealt out.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct DenseLayout {
    pub(crate) len: usize,
    first_owner: usize,
}

impl DenseLayout {
    /// Floats in a block. The last block is padded with zeros.
    pub(crate) fn dim(&self) -> usize {
        self.len.clamp(1, DENSE_BLOCK_FLOATS)
    }

    pub(crate) fn blocks(&self) -> usize {
        self.len.div_ceil(self.dim())
    }
}

pub(crate) struct Placement {
    owner_of_partition: Box<[u16; PARTITIONS]>,
    dense_floats: Vec<usize>,
}

impl Placement {
    /// There must be 1 to `PARTITIONS` owners.
    pub(crate) fn new(owners: usize) -> Self {
        let owner_of_partition =
            Box::new(std::array::from_fn(|partition| (partition * owners / PARTITIONS) as u16));
        Self { owner_of_partition, dense_floats: vec![0; owners] }
    }

    pub(crate) fn owners(&self) -> usize {
        self.dense_floats.len()
    }

    #[inline]
    pub(crate) fn owner(&self, dense: Option<DenseLayout>, id: u64) -> usize {
        match (self.owners(), dense) {
            (1, _) => 0,
            (owners, Some(layout)) => (layout.first_owner + id as usize) % owners,
            (_, None) => self.owner_of_partition[mix(id) as usize % PARTITIONS].into(),
        }
    }

    /// Deals a tensor's blocks round the owners, starting with the one that holds least.
    pub(crate) fn plan_dense(&self, len: usize) -> DenseLayout {
        let first_owner = (0..self.owners()).min_by_key(|&owner| self.dense_floats[owner]).unwrap_or(0);
        DenseLayout { len, first_owner }
    }

    pub(crate) fn add_dense(&mut self, layout: DenseLayout) {
        for block in 0..layout.blocks() {
            let owner = self.owner(Some(layout), block as u64);
            self.dense_floats[owner] += layout.dim();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dense_tensors_are_balanced_by_bytes() {
        let mut placement = Placement::new(7);
        for len in [3, 1_000_000, 64, 64, 5000, 400 * 400, 1, 400, 1025] {
            placement.add_dense(placement.plan_dense(len));
        }
        let (least, most) = (placement.dense_floats.iter().min(), placement.dense_floats.iter().max());
        assert!(most.unwrap() - least.unwrap() <= 2 * DENSE_BLOCK_FLOATS, "{:?}", placement.dense_floats);
    }

    #[test]
    fn the_blocks_of_a_5_gib_tensor_cover_it_once() {
        let len = (5 << 28) + 3;
        let mut placement = Placement::new(3);
        let layout = placement.plan_dense(len);
        placement.add_dense(layout);
        assert_eq!((layout.dim(), layout.blocks()), (1024, (5 << 18) + 1));
        assert_eq!(placement.dense_floats.iter().sum::<usize>(), len + 1021);
    }

    #[test]
    fn regular_ids_spread_evenly() {
        let placement = Placement::new(5);
        for stride in [1, 4096, 1 << 32, 1 << 47] {
            let mut counts = [0; 5];
            (0..50_000).for_each(|id| counts[placement.owner(None, id * stride)] += 1);
            assert!(counts.iter().all(|count| (9500..10_500).contains(count)), "{counts:?}");
        }
    }
}
