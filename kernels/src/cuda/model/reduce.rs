//! Sums in a fixed order: `reduce.cu`.

use crate::cuda::{Buffer, Device, DevicePtr, Grid, Kernel, Module, Result, Stream};

pub(super) type Floats = DevicePtr<f32>;
pub(super) type Words = DevicePtr<u32>;

/// As in `reduce.cu`.
const FAN: usize = 32;
/// Rows that one thread sums in a round of [`Reducer::columns`].
pub(super) const RUN: usize = 128;

/// A row-major matrix on the device.
#[derive(Debug, Clone, Copy)]
pub(super) struct Matrix {
    pub(super) values: Floats,
    pub(super) rows: usize,
    pub(super) columns: usize,
}

impl Matrix {
    pub(super) fn len(self) -> usize {
        self.rows * self.columns
    }
}

#[derive(Debug)]
pub(super) struct Reducer {
    runs: Kernel<(Floats, u32, u32, u32, u32, Floats)>,
    tier: Kernel<(Floats, Words, u32, u32, Floats)>,
    segments: Kernel<(Floats, Floats, Floats, Words, Words, u32, Floats)>,
}

/// Rows to be summed by segment, and room for the sums of their blocks.
#[derive(Debug)]
pub(super) struct Terms {
    pub(super) tiers: [Buffer<f32>; 3],
    width: usize,
}

impl Terms {
    pub(super) fn new(device: &Device, rows: usize, width: usize) -> Result<Self> {
        let tier = |rows: usize| Buffer::new(device, rows * width);
        Ok(Self { tiers: [tier(rows)?, tier(rows / FAN)?, tier(rows / FAN / FAN)?], width })
    }
}

/// Runs of rows. The two counts are read on the device.
#[derive(Debug, Clone, Copy)]
pub(super) struct Segments {
    pub(super) rows: Words,
    pub(super) count: Words,
    /// One more than `count`, rising, and none above `rows`.
    pub(super) starts: Words,
}

impl Reducer {
    pub(super) fn load(device: &Device) -> Result<Self> {
        let module = Module::load(device, include_str!("../../../cuda/ptx/reduce.ptx"))?;
        Ok(Self {
            runs: module.kernel("reduce_runs")?,
            tier: module.kernel("reduce_tier")?,
            segments: module.kernel("reduce_segments")?,
        })
    }

    /// The scratch that [`Self::columns`] needs.
    pub(super) fn scratch_len(rows: usize, columns: usize) -> usize {
        let rounds = std::iter::successors(Some(rows.div_ceil(RUN)), |runs| Some(runs.div_ceil(RUN)));
        rounds.take_while(|&runs| runs > 1).sum::<usize>() * columns
    }

    /// Writes the sum of each column.
    ///
    /// # Safety
    /// The matrix, its [`Self::scratch_len`] and a row at `sums` lie in live buffers.
    pub(super) unsafe fn columns(
        &self,
        stream: &Stream,
        mut matrix: Matrix,
        mut scratch: Floats,
        sums: Floats,
    ) -> Result<()> {
        loop {
            let Matrix { values, rows, columns } = matrix;
            let runs = rows.div_ceil(RUN).max(1);
            matrix = Matrix { values: if runs == 1 { sums } else { scratch }, rows: runs, columns };
            let arguments = (values, rows as u32, columns as u32, RUN as u32, runs as u32, matrix.values);
            // SAFETY: each round but the last writes its own part of the scratch.
            unsafe { self.runs.launch(stream, Grid::covering(matrix.len()), arguments) }?;
            if runs == 1 {
                return Ok(());
            }
            scratch = scratch.offset(matrix.len());
        }
    }

    /// Writes the sum of each segment of `terms`.
    ///
    /// # Safety
    /// When this runs, the segments are as described, `terms` has their rows, and `sums` a row for each.
    pub(super) unsafe fn segments(
        &self,
        stream: &Stream,
        terms: &Terms,
        segments: Segments,
        sums: &Buffer<f32>,
    ) -> Result<()> {
        let (width, [rows, first, second]) = (terms.width as u32, &terms.tiers);
        for (from, rows_per_row, into) in [(rows, 1, first), (first, FAN as u32, second)] {
            let arguments = (from.ptr(), segments.rows, rows_per_row, width, into.ptr());
            // SAFETY: a tier has a row for each whole block of the one below.
            unsafe { self.tier.launch(stream, Grid::covering(into.capacity()), arguments) }?;
        }
        let arguments =
            (rows.ptr(), first.ptr(), second.ptr(), segments.starts, segments.count, width, sums.ptr());
        // SAFETY: as the caller promises.
        unsafe { self.segments.launch(stream, Grid::covering(sums.capacity()), arguments) }
    }
}
