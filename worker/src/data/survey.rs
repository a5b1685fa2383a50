//! Checks rows, and tallies what their columns hold.

use std::sync::Arc;

use super::cells::{Cell, Cells};
use super::layout::{Layout, Table, Wanted, repeated_header};
use super::stats::{Distinct, Moments};
use super::value::{self, Number};
use super::{DataError, Result, libsvm};

/// This much text in a chunk, with no fraction among it, shows that a column holds no quantities.
const SETTLING_TEXTS: u64 = 32;

/// Consecutive rows of one file: the unit of work of a scan.
pub(super) struct Chunk {
    pub file: Arc<str>,
    pub layout: Arc<Layout>,
    pub text: Vec<u8>,
    /// Where each row ends in `text`, and its line in the file.
    pub rows: Vec<(usize, u64)>,
}

/// A value to show in a message.
#[derive(Clone)]
pub(super) struct Example {
    pub file: Arc<str>,
    pub line: u64,
    pub text: Vec<u8>,
}

impl Example {
    pub fn locate(&self, error: DataError) -> DataError {
        error.in_file(&self.file).at_line(self.line)
    }
}

/// How often a kind of value occurs, and where it first does.
#[derive(Clone, Default)]
pub(super) struct Sightings {
    pub count: u64,
    pub first: Option<Example>,
}

impl Sightings {
    #[inline]
    fn add(&mut self, place: Place<'_>, text: &[u8]) {
        if self.count == 0 {
            self.remember(place, text);
        }
        self.count += 1;
    }

    #[cold]
    fn remember(&mut self, (file, line): Place<'_>, text: &[u8]) {
        const EXAMPLE_BYTES_MAX: usize = 256;
        let text = text[..text.len().min(EXAMPLE_BYTES_MAX)].to_vec();
        self.first = Some(Example { file: file.clone(), line, text });
    }

    fn merge(&mut self, later: Self) {
        self.count += later.count;
        self.first = self.first.take().or(later.first);
    }
}

type Place<'a> = (&'a Arc<str>, u64);

#[derive(Clone, Default)]
pub(super) struct ColumnTally {
    pub numbers: Moments,
    pub ids: u64,
    pub text: Sightings,
    /// Those of `text` that look like `1,234.5` or `$3.99`.
    pub dressed: Sightings,
    pub point_fractions: Sightings,
    pub comma_fractions: Sightings,
    /// Whether the rest of the chunk counts as text without being looked at.
    settled: bool,
}

#[derive(Default)]
pub(super) struct Tally {
    /// Of -1, 0 and 1.
    pub labels: [Sightings; 3],
    /// Negative rows that follow a positive one, within a chunk.
    pub label_changes: u64,
    pub columns: Vec<ColumnTally>,
    /// By libsvm index.
    pub features: Vec<Moments>,
}

impl Tally {
    /// Merging in file order makes sums, and the examples kept, the same for any number of threads.
    pub fn merge(&mut self, later: Self) {
        self.labels.iter_mut().zip(later.labels).for_each(|(ours, theirs)| ours.merge(theirs));
        self.label_changes += later.label_changes;
        self.columns.resize_with(later.columns.len(), ColumnTally::default);
        for (ours, theirs) in self.columns.iter_mut().zip(later.columns) {
            ours.numbers.merge(&theirs.numbers);
            ours.ids += theirs.ids;
            ours.text.merge(theirs.text);
            ours.dressed.merge(theirs.dressed);
            ours.point_fractions.merge(theirs.point_fractions);
            ours.comma_fractions.merge(theirs.comma_fractions);
        }
        self.features.resize(self.features.len().max(later.features.len()), Moments::default());
        self.features.iter_mut().zip(&later.features).for_each(|(ours, theirs)| ours.merge(theirs));
    }
}

/// What is known about a column before its values are read.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Expect {
    Anything,
    Numbers,
}

/// One thread of a scan.
pub(super) struct Surveyor<'a> {
    wanted: &'a Wanted,
    expect: &'a [Expect],
    seeds: Vec<u64>,
    cells: Cells,
    /// One for each column; libsvm has one in all.
    pub distinct: Vec<Distinct>,
}

impl<'a> Surveyor<'a> {
    pub fn new(wanted: &'a Wanted, expect: &'a [Expect]) -> Self {
        let seeds = if wanted.libsvm {
            vec![value::column_seed(libsvm::FIELD_NAME)]
        } else {
            wanted.columns.iter().map(|name| value::column_seed(name)).collect()
        };
        let distinct = vec![Distinct::default(); seeds.len()];
        Self { wanted, expect, seeds, cells: Cells::default(), distinct }
    }

    pub fn survey(&mut self, chunk: &Chunk) -> Result<Tally> {
        let mut tally =
            Tally { columns: vec![ColumnTally::default(); self.expect.len()], ..Tally::default() };
        let (mut start, mut previous) = (0, None);
        for &(end, line) in &chunk.rows {
            let (record, place) = (&chunk.text[start..end], (&chunk.file, line));
            let label = match &*chunk.layout {
                Layout::Table(table) => self.table_row(table, record, place, &mut tally.columns),
                Layout::Libsvm => self.libsvm_row(record, &mut tally.features),
            };
            let label = label.map_err(|error| error.in_file(&chunk.file).at_line(line))?;
            tally.labels[(label + 1) as usize].add(place, &[]);
            tally.label_changes += u64::from(previous.replace(label) == Some(1) && label != 1);
            start = end;
        }
        Ok(tally)
    }

    fn table_row(
        &mut self,
        table: &Table,
        record: &[u8],
        place: Place<'_>,
        out: &mut [ColumnTally],
    ) -> Result<i8> {
        table.split(record, &mut self.cells)?;
        let cells = &self.cells;
        let label = table.label.map_or(&[][..], |position| cells.get(position).text);
        let label = value::label(label).map_err(|error| explain_label(error, label, &self.wanted.label))?;
        let comma = table.decimal_comma();
        for (column, (tally, &position)) in out.iter_mut().zip(&table.columns).enumerate() {
            let cell = cells.get(position);
            let is_text = tally.add_number(cell, comma, place);
            let checked = match self.expect[column] {
                Expect::Numbers if is_text => Err(value::not_a_number(cell.text)),
                Expect::Numbers => Ok(()),
                Expect::Anything => value::ids(cell, self.seeds[column], comma, |id| {
                    tally.ids += 1;
                    self.distinct[column].add(id);
                }),
            };
            checked.map_err(|error| error.in_column(&self.wanted.columns[column]))?;
        }
        Ok(label)
    }

    fn libsvm_row(&mut self, record: &[u8], out: &mut Vec<Moments>) -> Result<i8> {
        let label = value::label(libsvm::label(record))?;
        libsvm::features(record, |feature| {
            self.distinct[0].add(feature.id(self.seeds[0]));
            if feature.index < libsvm::SCALED_FEATURES {
                let index = feature.index as usize;
                if out.len() <= index {
                    out.resize(index + 1, Moments::default());
                }
                if feature.value == 1.0 { out[index].add_count(1) } else { out[index].add(feature.value) }
            }
        })?;
        Ok(label)
    }
}

impl ColumnTally {
    pub fn fractions(&self) -> u64 {
        self.point_fractions.count + self.comma_fractions.count
    }

    /// Returns whether the cell is text.
    #[inline(always)]
    fn add_number(&mut self, cell: Cell<'_>, decimal_comma: bool, place: Place<'_>) -> bool {
        if self.settled {
            self.text.count += 1;
            return true;
        }
        match value::number(cell, decimal_comma) {
            Number::Missing => {}
            Number::Count(count) => self.numbers.add_count(count),
            Number::Real(real) => {
                self.numbers.add(real);
                if real.fract() != 0.0 {
                    let comma = decimal_comma && cell.text.contains(&b',');
                    if comma { &mut self.comma_fractions } else { &mut self.point_fractions }
                        .add(place, cell.text);
                }
            }
            Number::Text => {
                self.text.add(place, cell.text);
                if value::is_dressed_number(cell.text) {
                    self.dressed.add(place, cell.text);
                }
                self.settled =
                    self.text.count == SETTLING_TEXTS && self.fractions() + self.dressed.count == 0;
                return true;
            }
        }
        false
    }
}

fn explain_label(error: DataError, text: &[u8], column: &str) -> DataError {
    if text.eq_ignore_ascii_case(column.as_bytes()) { repeated_header() } else { error.in_column(column) }
}
