//! Grouping a batch's entries by id: `group.cu`.

use bytemuck::{Pod, Zeroable};

use super::Extent;
use super::reduce::Words;
use crate::cuda::{Argument, Buffer, Device, DevicePtr, Grid, Kernel, Module, Result, Stream};

/// As in `group.cu`.
const DIGITS: usize = 256;
const TILE: usize = 512;
pub(super) const WARP: usize = 32;

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Pass {
    keys: Words,
    order: Words,
    counts: Words,
    totals: Words,
    len: u32,
    tiles: u32,
    shift: u32,
    padding: u32,
}

impl Argument for Pass {}

/// A batch's entries in the order of their ids, and within an id in their own.
#[derive(Debug)]
pub(super) struct Groups {
    pub(super) sorted: Buffer<u32>,
    /// The bag of the entry at each position.
    pub(super) bags: Buffer<u32>,
    /// Each id's first position, and then the number of entries.
    pub(super) starts: Buffer<u32>,
    counts: Buffer<u32>,
    totals: Buffer<u32>,
}

impl Groups {
    pub(super) fn new(device: &Device, room: Extent) -> Result<Self> {
        Ok(Self {
            sorted: Buffer::new(device, room.entries)?,
            bags: Buffer::new(device, room.entries)?,
            starts: Buffer::new(device, room.ids + 1)?,
            counts: Buffer::new(device, room.entries.div_ceil(TILE) * DIGITS)?,
            totals: Buffer::new(device, DIGITS)?,
        })
    }
}

#[derive(Debug)]
pub(super) struct Grouper {
    count: Kernel<(Pass,)>,
    scan: Kernel<(Pass,)>,
    scatter: Kernel<(Pass, Words)>,
    starts: Kernel<(Words, Words, u32, u32, Words)>,
    bags: Kernel<(Words, u32, Words, u32, Words)>,
}

impl Grouper {
    pub(super) fn load(device: &Device) -> Result<Self> {
        let module = Module::load(device, include_str!("../../../cuda/ptx/group.ptx"))?;
        Ok(Self {
            count: module.kernel("group_count")?,
            scan: module.kernel("group_scan")?,
            scatter: module.kernel("group_scatter")?,
            starts: module.kernel("group_starts")?,
            bags: module.kernel("group_bags")?,
        })
    }

    /// # Safety
    /// `entries` and `offsets` are those of a batch of that extent with `bags` bags, and `into` has room for it.
    pub(super) unsafe fn group(
        &self,
        stream: &Stream,
        extent: Extent,
        entries: Words,
        (offsets, bags): (Words, usize),
        into: &Groups,
    ) -> Result<()> {
        let (len, tiles, sorted) = (extent.entries as u32, extent.entries.div_ceil(TILE), into.sorted.ptr());
        let (counts, totals, by_tile) = (into.counts.ptr(), into.totals.ptr(), Grid::covering(tiles * WARP));
        let passes = (extent.ids.max(2) - 1).ilog2() / DIGITS.ilog2() + 1;
        let mut order = DevicePtr::NULL;
        // SAFETY: every buffer has room for the extent, and each pass writes a permutation of the entries.
        unsafe {
            for index in 0..passes {
                // The last pass writes `sorted`. Until then `bags` is free to take every other one.
                let target = if (passes - index) % 2 == 1 { sorted } else { into.bags.ptr() };
                let (tiles, shift) = (tiles as u32, index * DIGITS.ilog2());
                let pass = Pass { keys: entries, order, counts, totals, len, tiles, shift, padding: 0 };
                self.count.launch(stream, by_tile, (pass,))?;
                self.scan.launch(stream, Grid::covering(DIGITS * WARP), (pass,))?;
                self.scatter.launch(stream, by_tile, (pass, target))?;
                order = target;
            }
            let arguments = (entries, sorted, len, extent.ids as u32, into.starts.ptr());
            self.starts.launch(stream, Grid::covering(extent.ids + 1), arguments)?;
            let arguments = (offsets, bags as u32, sorted, len, into.bags.ptr());
            self.bags.launch(stream, Grid::covering(extent.entries), arguments)
        }
    }
}
