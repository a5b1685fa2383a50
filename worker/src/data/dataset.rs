//! The result of a scan: all that a worker needs in order to read the files.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::Schema;
use super::layout::Layout;

const BLOCK_ROWS_MIN: u64 = 256;
/// Beyond one for each file. Blocks grow instead, so that the index does not grow with the data.
const BLOCKS_MAX: usize = 4096;

/// Checked files, their schema and an index of their rows.
///
/// Its serialised form is for handing to workers of the same build, not for storage.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Dataset {
    pub(super) schema: Schema,
    pub(super) files: Vec<DataFile>,
    pub(super) blocks: Vec<Block>,
    pub(super) positives: u64,
}

impl Dataset {
    /// How the columns become inputs.
    pub fn schema(&self) -> &Schema {
        &self.schema
    }

    /// Rows in all files; never zero.
    pub fn rows(&self) -> u64 {
        self.blocks.iter().map(|block| block.rows).sum()
    }

    /// Rows whose label is 1.
    pub fn positives(&self) -> u64 {
        self.positives
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct DataFile {
    /// Absolute; not a `PathBuf`, which serialises only if it is UTF-8.
    pub path: OsString,
    /// As the user wrote it.
    pub name: String,
    pub bytes: u64,
    pub seekable: bool,
    pub layout: Layout,
}

/// Consecutive rows that can be read on their own. A file that cannot be sought is one block.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Block {
    pub file: usize,
    pub first_row: u64,
    pub rows: u64,
    /// The range of the text from the start of the first row to the end of the last.
    pub start: u64,
    pub end: u64,
    /// The wrapping sum of every row's `checksum`.
    pub checksum: u64,
}

impl Block {
    fn extend(&mut self, next: &Self) {
        self.rows += next.rows;
        self.end = next.end;
        self.checksum = self.checksum.wrapping_add(next.checksum);
    }
}

/// Depends on the row's number in its file, so that a sum shows rows that changed places.
pub(super) fn checksum(row: u64, text: &[u8]) -> u64 {
    xxh3_64(text).wrapping_mul(2 * row + 1)
}

/// Groups rows into blocks. Blocks are counted in rows, so that spelling does not move their edges.
pub(super) struct Indexer {
    pub blocks: Vec<Block>,
    block_rows: u64,
}

impl Indexer {
    pub fn new() -> Self {
        Self { blocks: Vec::new(), block_rows: BLOCK_ROWS_MIN }
    }

    pub fn add(&mut self, row: Block, seekable: bool) {
        if self.blocks.len() > BLOCKS_MAX + row.file {
            self.double_blocks();
        }
        match self.blocks.last_mut() {
            Some(last) if last.file == row.file && (last.rows < self.block_rows || !seekable) => {
                last.extend(&row)
            }
            _ => self.blocks.push(row),
        }
    }

    fn double_blocks(&mut self) {
        self.block_rows *= 2;
        self.blocks.dedup_by(|next, kept| {
            let joins = kept.file == next.file && kept.rows < self.block_rows;
            if joins {
                kept.extend(next);
            }
            joins
        });
    }
}
