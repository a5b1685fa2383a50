//! Turns records into the rows of a batch.

use super::cells::{Cell, Cells};
use super::layout::{Layout, Table};
use super::schema::{Inputs, SCALED_MAX, Scale};
use super::value::{self, Number};
use super::{DataError, Result, Schema, libsvm};
use crate::Batch;

/// Counts below this are scaled by looking them up, which saves a logarithm.
const SMALL_COUNTS: usize = 512;

struct NumericColumn {
    scale: Scale,
    /// For a blank, then for each small count.
    scaled: [f32; 1 + SMALL_COUNTS],
}

impl NumericColumn {
    fn new(scale: Scale) -> Self {
        let scaled =
            std::array::from_fn(|at| at.checked_sub(1).map_or(0.0, |count| scale.apply(count as f64)));
        Self { scale, scaled }
    }

    #[inline(always)]
    fn read(&self, cell: Cell<'_>, decimal_comma: bool) -> Option<f32> {
        // Blanks come at random, so they take the same branch as small counts.
        let at = value::short_count(cell).map(|count| count as usize + usize::from(!cell.text.is_empty()));
        if let Some(&scaled) = at.and_then(|at| self.scaled.get(at)) {
            return Some(scaled);
        }
        match value::number(cell, decimal_comma) {
            Number::Missing => Some(0.0),
            Number::Count(count) => Some(self.scale.apply(count.into())),
            Number::Real(real) => Some(self.scale.apply(real)),
            Number::Text => None,
        }
    }
}

/// Fills batches: `begin`, then `push` for each row, then `finish`.
pub(super) struct Encoder {
    labelled: bool,
    /// The fields, then the numeric columns.
    names: Vec<String>,
    seeds: Vec<u64>,
    numeric: Vec<NumericColumn>,
    /// By libsvm index.
    feature_scales: Vec<Option<Scale>>,
    cells: Cells,
    /// An open-addressed set of positions in the batch's ids.
    slots: Vec<u32>,
}

impl Encoder {
    pub fn new(schema: &Schema, labelled: bool) -> Self {
        let (mut seeds, mut columns, mut feature_scales) = (Vec::new(), Vec::new(), Vec::new());
        match &schema.inputs {
            Inputs::Table { categories, numeric, .. } => {
                seeds.extend(categories.iter().map(|column| value::column_seed(&column.name)));
                columns.extend(numeric.iter().map(|column| NumericColumn::new(column.scale)));
            }
            Inputs::Libsvm { scales, .. } => {
                seeds.push(value::column_seed(libsvm::FIELD_NAME));
                feature_scales
                    .resize(scales.iter().map(|s| usize::from(s.index) + 1).max().unwrap_or(0), None);
                scales.iter().for_each(|s| feature_scales[usize::from(s.index)] = Some(s.scale));
            }
        }
        let (names, cells) = (schema.wanted().columns, Cells::default());
        Self { labelled, names, seeds, numeric: columns, feature_scales, cells, slots: Vec::new() }
    }

    pub fn begin(&mut self, batch: &mut Batch) {
        batch.rows = 0;
        batch.labels.clear();
        batch.ids.clear();
        batch.offsets.clear();
        batch.offsets.push(0);
        batch.entries.clear();
        batch.weights.clear();
        batch.numeric.clear();
    }

    /// Until `finish`, `batch.ids` has the id of every entry.
    pub fn push(&mut self, layout: &Layout, record: &[u8], batch: &mut Batch) -> Result<()> {
        batch.rows += 1;
        match layout {
            Layout::Table(table) => self.push_table(table, record, batch),
            Layout::Libsvm => self.push_libsvm(record, batch),
        }
    }

    /// Of the table row that was pushed last.
    pub fn cells(&self) -> &Cells {
        &self.cells
    }

    fn push_table(&mut self, table: &Table, record: &[u8], batch: &mut Batch) -> Result<()> {
        table.split(record, &mut self.cells)?;
        let cells = &self.cells;
        if let Some(position) = table.label.filter(|_| self.labelled) {
            batch.labels.push(value::label(cells.get(position).text)?.max(0).into());
        }
        let (fields, comma) = (self.seeds.len(), table.decimal_comma());
        for (field, (&seed, &position)) in self.seeds.iter().zip(&table.columns).enumerate() {
            value::ids(cells.get(position), seed, comma, |id| batch.ids.push(id))
                .map_err(|error| error.in_column(&self.names[field]))?;
            batch.offsets.push(batch.ids.len() as u32);
        }
        for (number, (column, &position)) in self.numeric.iter().zip(&table.columns[fields..]).enumerate() {
            let cell = cells.get(position);
            let refuse = || value::not_a_number(cell.text).in_column(&self.names[fields + number]);
            batch.numeric.push(column.read(cell, comma).ok_or_else(refuse)?);
        }
        Ok(())
    }

    fn push_libsvm(&mut self, record: &[u8], batch: &mut Batch) -> Result<()> {
        if self.labelled {
            batch.labels.push(value::label(libsvm::label(record))?.max(0).into());
        }
        libsvm::features(record, |feature| {
            batch.ids.push(feature.id(self.seeds[0]));
            batch.weights.push(match self.feature_scales.get(feature.index as usize) {
                Some(Some(scale)) => scale.apply(feature.value),
                _ => damped(feature.value),
            });
        })?;
        batch.offsets.push(batch.ids.len() as u32);
        Ok(())
    }

    pub fn finish(&mut self, batch: &mut Batch) -> Result<()> {
        if batch.ids.len() >= u32::MAX as usize {
            return Err(DataError::input("a batch holds 2^32 values or more; lower --batch-size"));
        }
        if batch.weights.iter().all(|&weight| weight == 1.0) {
            batch.weights.clear();
        }
        self.slots.clear();
        self.slots.resize((2 * batch.ids.len()).next_power_of_two(), u32::MAX);
        batch.entries.resize(batch.ids.len(), 0);
        let distinct = deduplicate(&mut batch.ids, &mut batch.entries, &mut self.slots);
        batch.ids.truncate(distinct);
        Ok(())
    }
}

/// Moves the distinct ids to the front and returns their number. `slots` starts as all `u32::MAX`.
///
/// Whether an id is new cannot be predicted, so nothing branches on it: each id is put after the
/// distinct ones, where a free slot then finds it.
fn deduplicate(ids: &mut [u64], entries: &mut [u32], slots: &mut [u32]) -> usize {
    let (mask, mut distinct) = (slots.len() - 1, 0);
    for (at, entry) in entries.iter_mut().enumerate() {
        let id = ids[at];
        ids[distinct as usize] = id;
        // Ids are hashes already, so their low bits choose the slot.
        let mut slot = id as usize & mask;
        while ids[slots[slot].min(distinct) as usize] != id {
            slot = (slot + 1) & mask;
        }
        *entry = slots[slot].min(distinct);
        slots[slot] = *entry;
        distinct += u32::from(*entry == distinct);
    }
    distinct as usize
}

/// The weight of a libsvm feature that has no scale of its own.
fn damped(value: f64) -> f32 {
    if value.abs() <= 1.0 {
        value as f32
    } else {
        (1.0 + value.abs().ln()).min(SCALED_MAX).copysign(value) as f32
    }
}
