//! The order of the rows in an epoch.
//!
//! Blocks are taken in random order and read by many lanes at once, a few rows from each in turn.
//! The rows collect in a window, which is shuffled and used up before the next one is read. Nothing
//! here knows about workers, so all of them see the same order.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::dataset::{Block, DataFile, checksum};
use super::records::Records;
use super::{DataError, Dataset, Result, source};

const LANES: usize = 64;
const TURN_ROWS: u64 = 256;
const WARM_ROWS: usize = 32;
const WINDOW_CELLS: u64 = 4 << 20;
const WINDOW_BYTES: u64 = 32 << 20;
/// Reached only where a stretch of rows is far longer than the average.
const WINDOW_BYTES_MAX: usize = 48 << 20;

/// Counted in cells, so that spelling changes nothing unless the rows are unusually long.
pub(super) fn window_rows(dataset: &Dataset) -> u64 {
    let (rows, shape) = (dataset.rows(), dataset.schema.shape());
    let bytes: u64 = dataset.blocks.iter().map(|block| block.end - block.start).sum();
    let mut window_rows = WINDOW_CELLS / (shape.fields + shape.numeric + 4) as u64;
    while window_rows > 1 && window_rows.min(rows) * (bytes / rows) > WINDOW_BYTES {
        window_rows /= 2;
    }
    // Equal windows: a small last one would mix few blocks.
    rows.div_ceil(rows.div_ceil(window_rows))
}

/// A file that is one block although the data takes several windows.
pub(super) fn poorly_mixed_file(dataset: &Dataset) -> Option<&DataFile> {
    let window_rows = window_rows(dataset);
    let mut long =
        dataset.blocks.iter().filter(|block| block.rows > window_rows).map(|b| &dataset.files[b.file]);
    long.find(|file| !file.seekable)
}

/// Reads one block, and makes sure that it is what the scan saw.
struct Lane {
    block: Block,
    records: Records,
    rows_read: u64,
    checksum: u64,
}

impl Lane {
    fn open(dataset: &Dataset, block: Block, buffer: Vec<u8>) -> Result<Self> {
        let file = &dataset.files[block.file];
        let path = Path::new(&file.path);
        if source::regular_file_bytes(path)? != file.bytes {
            return Err(DataError::changed());
        }
        let text = text_of(block, path, file.seekable)?;
        let records = Records::with_buffer(text, file.layout.framing(), buffer);
        Ok(Self { block, records, rows_read: 0, checksum: 0 })
    }

    fn is_finished(&self) -> bool {
        self.rows_read == self.block.rows
    }

    fn read(&mut self, rows: u64, window: &mut Window) -> Result<()> {
        for _ in 0..rows.min(self.block.rows - self.rows_read) {
            let text = self.records.next().map_err(unexpected)?.ok_or_else(DataError::changed)?.text;
            self.checksum = self.checksum.wrapping_add(checksum(self.block.first_row + self.rows_read, text));
            self.rows_read += 1;
            let start = window.text.len() as u32;
            window.text.extend_from_slice(text);
            window.rows.push(Row { start, end: window.text.len() as u32, file: self.block.file as u32 });
            if window.text.len() >= WINDOW_BYTES_MAX {
                break;
            }
        }
        if self.is_finished()
            && (self.checksum != self.block.checksum || self.records.next().map_err(unexpected)?.is_some())
        {
            return Err(DataError::changed());
        }
        Ok(())
    }
}

fn text_of(block: Block, path: &Path, seekable: bool) -> Result<source::Bytes> {
    if seekable {
        let mut file = File::open(path).map_err(DataError::io)?;
        file.seek(SeekFrom::Start(block.start)).map_err(DataError::io)?;
        return Ok(Box::new(file.take(block.end - block.start)));
    }
    let mut text = source::open(path)?.text;
    io::copy(&mut text.by_ref().take(block.start), &mut io::sink()).map_err(DataError::io)?;
    Ok(text)
}

/// The scan found nothing wrong, so bad input now means that the file is no longer the same.
pub(super) fn unexpected(error: DataError) -> DataError {
    if error.is_bad_input() { DataError::changed() } else { error }
}

#[derive(Clone, Copy)]
struct Row {
    start: u32,
    end: u32,
    file: u32,
}

#[derive(Default)]
struct Window {
    text: Vec<u8>,
    rows: Vec<Row>,
    used: usize,
}

impl Window {
    /// Shuffled rows miss the cache. Touching several at once overlaps the waits.
    fn warm_next_rows(&self) {
        let mut touched = 0;
        for row in self.rows[self.used..].iter().take(WARM_ROWS) {
            let text = &self.text[row.start as usize..row.end as usize];
            touched ^= text.iter().step_by(64).chain(text.last()).fold(0, |all, byte| all ^ byte);
        }
        std::hint::black_box(touched);
    }
}

/// The rows of a data set, epoch after epoch.
pub(super) struct Rows<'a> {
    dataset: &'a Dataset,
    window_rows: u64,
    lanes_max: usize,
    /// Absent when rows keep their order.
    random: Option<SmallRng>,
    unread: VecDeque<Block>,
    lanes: VecDeque<Lane>,
    spare_buffer: Vec<u8>,
    window: Window,
}

impl<'a> Rows<'a> {
    pub fn new(dataset: &'a Dataset) -> Self {
        let (unread, lanes, spare_buffer, window) = Default::default();
        Self { dataset, window_rows: 0, lanes_max: 1, random: None, unread, lanes, spare_buffer, window }
    }

    /// Starts an epoch, once every row of the one before has been taken. No seed, no shuffling.
    pub fn start_epoch(&mut self, seed: Option<u64>, epoch: u64) {
        self.random = seed.map(|seed| SmallRng::seed_from_u64(xxh3_64_with_seed(&epoch.to_le_bytes(), seed)));
        self.window_rows = if seed.is_some() { window_rows(self.dataset) } else { TURN_ROWS };
        self.unread = self.dataset.blocks.iter().copied().collect();
        self.lanes_max = 1;
        // Data that fits one window is read in order, which gives the same result with and without gzip.
        if let Some(random) = self.random.as_mut().filter(|_| self.window_rows < self.dataset.rows()) {
            self.unread.make_contiguous().shuffle(random);
            self.lanes_max = LANES;
        }
    }

    /// The next row's file and text. The epoch must have one left.
    pub fn next(&mut self) -> Result<(&'a DataFile, &[u8])> {
        if self.window.used == self.window.rows.len() {
            self.fill_window()?;
        }
        if self.window.used.is_multiple_of(WARM_ROWS) {
            self.window.warm_next_rows();
        }
        let Row { start, end, file } = self.window.rows[self.window.used];
        self.window.used += 1;
        Ok((&self.dataset.files[file as usize], &self.window.text[start as usize..end as usize]))
    }

    /// Passes over rows that belong to other workers.
    pub fn skip(&mut self, mut rows: usize) -> Result<()> {
        while rows > self.window.rows.len() - self.window.used {
            rows -= self.window.rows.len() - self.window.used;
            self.fill_window()?;
        }
        self.window.used += rows;
        Ok(())
    }

    fn fill_window(&mut self) -> Result<()> {
        self.window.text.clear();
        self.window.rows.clear();
        self.window.used = 0;
        // Short turns, if the window is small, so that it still draws on every lane.
        let turn_rows = TURN_ROWS.min(self.window_rows.div_ceil(self.lanes_max as u64));
        while (self.window.rows.len() as u64) < self.window_rows && self.window.text.len() < WINDOW_BYTES_MAX
        {
            let Some(mut lane) = self.next_lane()? else { break };
            let rows = turn_rows.min(self.window_rows - self.window.rows.len() as u64);
            let name = &self.dataset.files[lane.block.file].name;
            lane.read(rows, &mut self.window).map_err(|error| error.in_file(name))?;
            if lane.is_finished() {
                self.spare_buffer = lane.records.into_buffer();
            } else {
                self.lanes.push_back(lane);
            }
        }
        assert!(!self.window.rows.is_empty(), "more rows were asked for than an epoch has");
        if let Some(random) = &mut self.random {
            self.window.rows.shuffle(random);
        }
        Ok(())
    }

    fn next_lane(&mut self) -> Result<Option<Lane>> {
        if self.lanes.len() < self.lanes_max
            && let Some(block) = self.unread.pop_front()
        {
            let lane = Lane::open(self.dataset, block, std::mem::take(&mut self.spare_buffer));
            return lane.map(Some).map_err(|error| error.in_file(&self.dataset.files[block.file].name));
        }
        Ok(self.lanes.pop_front())
    }
}
