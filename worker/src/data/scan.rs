//! The first pass over a data set: one thread reads and indexes rows while others check them.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;
use std::thread;

use super::dataset::{Block, DataFile, Indexer, checksum};
use super::error::printable;
use super::infer::Findings;
use super::layout::{Layout, Wanted};
use super::pool::Pool;
use super::records::{Framing, Records};
use super::survey::{Chunk, Expect, Surveyor};
use super::value::normalised;
use super::{DataError, Dataset, Result, Schema, order, source};

const CHUNK_ROWS: usize = 1024;
const CHUNK_BYTES_MAX: usize = 2 << 20;
/// One reading thread cannot feed more.
const THREADS_MAX: usize = 8;

/// The user's say in the schema. Names match in any letter case.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Options {
    /// The label column; by default the one called `label` or `click`.
    pub label: Option<String>,
    /// Columns to leave out.
    pub ignore: Vec<String>,
    /// Columns to read as quantities even if they hold only whole numbers.
    pub numeric: Vec<String>,
}

/// Checks every line of some training files, and chooses their schema.
pub fn scan(paths: &[impl AsRef<Path>], options: &Options) -> Result<Dataset> {
    let paths = regular_files(paths)?;
    let choose =
        |path| Wanted::choose(&mut Records::new(source::open(path)?.text, Framing::Unknown), options);
    let (wanted, ignored) = choose(paths[0]).map_err(|error| error.in_file(&paths[0].to_string_lossy()))?;
    let numeric: Vec<String> = options.numeric.iter().map(|name| normalised(name)).collect();
    let expect =
        |name: &String| if numeric.contains(&normalised(name)) { Expect::Numbers } else { Expect::Anything };
    let expect: Vec<Expect> = wanted.columns.iter().map(expect).collect();

    let (files, blocks, findings) = read_all(&paths, &wanted, &expect)?;
    let schema = findings.schema(&wanted, &expect, ignored)?;
    let mut dataset = Dataset { schema, files, blocks, positives: findings.positives() };
    follow_schema_order(&mut dataset, &wanted);
    if let Some(file) = order::poorly_mixed_file(&dataset).filter(|_| findings.is_sorted_by_label()) {
        let warning = format!(
            "the rows are sorted by label, and {} can be read only from its start, so shuffling cannot \
             mix them; save it uncompressed in UTF-8, or shuffle it once",
            printable(&file.name)
        );
        dataset.schema.warn(warning);
    }
    Ok(dataset)
}

/// Checks every line of some labelled files, such as a test set, against a schema chosen earlier.
pub fn scan_with_schema(paths: &[impl AsRef<Path>], schema: &Schema) -> Result<Dataset> {
    schema.check_version()?;
    let wanted = schema.wanted();
    let mut expect = vec![Expect::Numbers; wanted.columns.len()];
    expect.iter_mut().take(schema.shape().fields).for_each(|expect| *expect = Expect::Anything);
    let (files, blocks, findings) = read_all(&regular_files(paths)?, &wanted, &expect)?;
    Ok(Dataset { schema: schema.clone(), files, blocks, positives: findings.positives() })
}

/// Finds a wrong path before any time is spent on the files before it.
fn regular_files(paths: &[impl AsRef<Path>]) -> Result<Vec<&Path>> {
    if paths.is_empty() {
        return Err(DataError::input("no data file was given; name at least one"));
    }
    let paths: Vec<&Path> = paths.iter().map(AsRef::as_ref).collect();
    for path in &paths {
        source::regular_file_bytes(path).map_err(|error| error.in_file(&path.to_string_lossy()))?;
    }
    Ok(paths)
}

/// Layouts list columns as they were `scanned`; the encoder takes them as the schema has them.
fn follow_schema_order(dataset: &mut Dataset, scanned: &Wanted) {
    let index: HashMap<&String, usize> = scanned.columns.iter().zip(0..).collect();
    let order: Vec<usize> = dataset.schema.wanted().columns.iter().map(|name| index[name]).collect();
    for file in &mut dataset.files {
        if let Layout::Table(table) = &mut file.layout {
            table.columns = order.iter().map(|&column| table.columns[column]).collect();
        }
    }
}

fn read_all(
    paths: &[&Path],
    wanted: &Wanted,
    expect: &[Expect],
) -> Result<(Vec<DataFile>, Vec<Block>, Findings)> {
    let threads = thread::available_parallelism().map_or(1, NonZeroUsize::get).min(THREADS_MAX);
    thread::scope(|scope| {
        let mut pool = Pool::default();
        for _ in 0..threads {
            pool.spawn(scope, Surveyor::new(wanted, expect))?;
        }
        let mut indexer = Indexer::new();
        let files = paths
            .iter()
            .enumerate()
            .map(|(number, path)| read_file(path, number, wanted, &mut indexer, &mut pool));
        let files: Result<Vec<DataFile>> = files.collect();
        // Rows already handed out come before whatever stopped the reading: their error goes first.
        let findings = pool.finish()?;
        let files = files?;
        findings.check_labels()?;
        findings.check_decimal_marks()?;
        Ok((files, indexer.blocks, findings))
    })
}

fn read_file(
    path: &Path,
    number: usize,
    wanted: &Wanted,
    indexer: &mut Indexer,
    pool: &mut Pool<'_>,
) -> Result<DataFile> {
    let name = path.to_string_lossy().into_owned();
    let mut read = || {
        let bytes = source::regular_file_bytes(path)?;
        let source::Source { text, file_offset } = source::open(path)?;
        let mut records = Records::new(text, Framing::Unknown);
        let layout = wanted.locate(&mut records)?;
        let mut chunk = Chunk {
            file: name.as_str().into(),
            layout: Arc::new(layout.clone()),
            text: Vec::new(),
            rows: Vec::new(),
        };
        let rows = read_rows(&mut records, number, file_offset, indexer, &mut chunk, pool);
        pool.submit(&mut chunk);
        if rows? == 0 {
            return Err(DataError::input("the file has a header but no rows; check the step that wrote it"));
        }
        if source::regular_file_bytes(path)? != bytes {
            return Err(DataError::changed());
        }
        let path = path.canonicalize().map_err(DataError::io)?.into_os_string();
        Ok(DataFile { path, name: name.clone(), bytes, seekable: file_offset.is_some(), layout })
    };
    read().and_then(|file| pool.healthy().map(|()| file)).map_err(|error| error.in_file(&name))
}

fn read_rows(
    records: &mut Records,
    file: usize,
    file_offset: Option<u64>,
    indexer: &mut Indexer,
    chunk: &mut Chunk,
    pool: &mut Pool<'_>,
) -> Result<u64> {
    let mut rows = 0;
    while let Some(record) = records.next()? {
        let start = file_offset.unwrap_or(0) + record.offset;
        let (end, checksum) = (start + record.text.len() as u64, checksum(rows, record.text));
        indexer.add(Block { file, first_row: rows, rows: 1, start, end, checksum }, file_offset.is_some());
        rows += 1;
        chunk.text.extend_from_slice(record.text);
        chunk.rows.push((chunk.text.len(), record.line));
        if chunk.rows.len() == CHUNK_ROWS || chunk.text.len() >= CHUNK_BYTES_MAX {
            pool.submit(chunk);
            pool.healthy()?;
        }
    }
    Ok(rows)
}
