//! Reads rows for prediction: once, in order and without a scan, so that a pipe will do.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};

use super::encode::Encoder;
use super::layout::{Layout, Wanted, repeated_header};
use super::records::{Framing, Records};
use super::{DataError, Result, Schema, source};
use crate::Batch;

struct OpenFile {
    name: String,
    records: Records,
    layout: Layout,
}

/// Unlabelled batches from files or pipes, in input order.
pub struct Stream {
    /// The schema's columns, then the kept ones.
    wanted: Wanted,
    encoder: Encoder,
    unopened: VecDeque<PathBuf>,
    current: Option<OpenFile>,
    kept_columns: usize,
    kept_text: String,
    kept_offsets: Vec<usize>,
}

impl Stream {
    /// Prepares to read `paths`, which need no label column. `keep` names columns for [`Self::kept`].
    pub fn open(paths: &[impl AsRef<Path>], schema: &Schema, keep: &[String]) -> Result<Self> {
        schema.check_version()?;
        let mut wanted = Wanted { label_optional: true, ..schema.wanted() };
        if wanted.libsvm && !keep.is_empty() {
            return Err(DataError::input("libsvm data has no named columns; leave out --keep"));
        }
        wanted.columns.extend_from_slice(keep);
        let unopened: VecDeque<PathBuf> = paths.iter().map(|path| path.as_ref().to_owned()).collect();
        for path in &unopened {
            path.metadata().map_err(|error| DataError::io(error).in_file(&path.to_string_lossy()))?;
        }
        let (encoder, kept_text, kept_offsets) = (Encoder::new(schema, false), String::new(), Vec::new());
        Ok(Self {
            wanted,
            encoder,
            unopened,
            current: None,
            kept_columns: keep.len(),
            kept_text,
            kept_offsets,
        })
    }

    /// Fills `batch` with the next `rows` rows, or all that are left. Returns false if there are none.
    pub fn next_into(&mut self, rows: usize, batch: &mut Batch) -> Result<bool> {
        self.encoder.begin(batch);
        self.kept_text.clear();
        self.kept_offsets.clear();
        self.kept_offsets.push(0);
        while batch.rows < rows {
            let Some(mut file) = self.take_file()? else { break };
            if self.read_rows(&mut file, rows, batch).map_err(|error| error.in_file(&file.name))? {
                self.current = Some(file);
            }
        }
        self.encoder.finish(batch)?;
        Ok(batch.rows > 0)
    }

    /// The text of the kept columns, unquoted and trimmed, in a row of the latest batch.
    pub fn kept(&self, row: usize) -> impl Iterator<Item = &str> {
        let offsets = &self.kept_offsets[row * self.kept_columns..=(row + 1) * self.kept_columns];
        offsets.windows(2).map(|range| &self.kept_text[range[0]..range[1]])
    }

    fn take_file(&mut self) -> Result<Option<OpenFile>> {
        if self.current.is_some() {
            return Ok(self.current.take());
        }
        let Some(path) = self.unopened.pop_front() else { return Ok(None) };
        let name = path.to_string_lossy().into_owned();
        let text = source::open(&path).map_err(|error| error.in_file(&name))?.text;
        let mut records = Records::new(text, Framing::Unknown);
        let layout = self.wanted.locate(&mut records).map_err(|error| error.in_file(&name))?;
        Ok(Some(OpenFile { name, records, layout }))
    }

    /// Returns whether the file may have more.
    fn read_rows(&mut self, file: &mut OpenFile, rows: usize, batch: &mut Batch) -> Result<bool> {
        while batch.rows < rows {
            let Some(record) = file.records.next()? else { return Ok(false) };
            self.encoder
                .push(&file.layout, record.text, batch)
                .map_err(|error| error.at_line(record.line))?;
            let Layout::Table(table) = &file.layout else { continue };
            let cells = self.encoder.cells();
            let is_name =
                |(&at, name): (&usize, &String)| cells.get(at).text.eq_ignore_ascii_case(name.as_bytes());
            if table.columns.len() > 1 && table.columns.iter().zip(&self.wanted.columns).all(is_name) {
                return Err(repeated_header().at_line(record.line));
            }
            for &position in &table.columns[table.columns.len() - self.kept_columns..] {
                self.kept_text.push_str(&String::from_utf8_lossy(cells.get(position).text));
                self.kept_offsets.push(self.kept_text.len());
            }
        }
        Ok(true)
    }
}
