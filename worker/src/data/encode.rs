//! Turns records into the rows of a batch.

use super::cells::{Cells, Splitter};
use super::layout::{Layout, Table};
use super::schema::{Inputs, SCALED_MAX, Scale};
use super::value::{self, Number};
use super::{DataError, Result, Schema, libsvm};
use crate::Batch;

/// Counts below this are scaled by looking them up, which saves a logarithm.
const SMALL_COUNTS: usize = 256;

struct NumericColumn {
    scale: Scale,
    small_counts: [f32; SMALL_COUNTS],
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
    splitter: Splitter,
    /// The id of each entry, until `finish` removes the duplicates.
    ids: Vec<u64>,
    /// An open-addressed set of positions in the batch's ids.
    slots: Vec<u32>,
}

impl Encoder {
    pub fn new(schema: &Schema, labelled: bool) -> Self {
        let (mut seeds, mut columns, mut feature_scales) = (Vec::new(), Vec::new(), Vec::new());
        match &schema.inputs {
            Inputs::Table { categories, numeric, .. } => {
                seeds.extend(categories.iter().map(|column| value::column_seed(&column.name)));
                columns.extend(numeric.iter().map(|column| NumericColumn {
                    scale: column.scale,
                    small_counts: std::array::from_fn(|count| column.scale.apply(count as f64)),
                }));
            }
            Inputs::Libsvm { scales, .. } => {
                seeds.push(value::column_seed(libsvm::FIELD_NAME));
                feature_scales
                    .resize(scales.iter().map(|s| usize::from(s.index) + 1).max().unwrap_or(0), None);
                scales.iter().for_each(|s| feature_scales[usize::from(s.index)] = Some(s.scale));
            }
        }
        let (names, splitter) = (schema.wanted().columns, Splitter::default());
        Self {
            labelled,
            names,
            seeds,
            numeric: columns,
            feature_scales,
            splitter,
            ids: Vec::new(),
            slots: Vec::new(),
        }
    }

    pub fn begin(&mut self, batch: &mut Batch) {
        self.ids.clear();
        batch.rows = 0;
        batch.labels.clear();
        batch.ids.clear();
        batch.offsets.clear();
        batch.offsets.push(0);
        batch.entries.clear();
        batch.weights.clear();
        batch.numeric.clear();
    }

    /// Adds a row. For a table, returns its cells.
    pub fn push<'a>(
        &'a mut self,
        layout: &Layout,
        record: &'a [u8],
        batch: &mut Batch,
    ) -> Result<Option<Cells<'a>>> {
        batch.rows += 1;
        match layout {
            Layout::Table(table) => self.push_table(table, record, batch).map(Some),
            Layout::Libsvm => self.push_libsvm(record, batch).map(|()| None),
        }
    }

    fn push_table<'a>(&'a mut self, table: &Table, record: &'a [u8], batch: &mut Batch) -> Result<Cells<'a>> {
        let cells = table.split(record, &mut self.splitter)?;
        if let Some(position) = table.label.filter(|_| self.labelled) {
            batch.labels.push(value::label(cells.get(position).text)?.max(0).into());
        }
        let (fields, comma) = (self.seeds.len(), table.decimal_comma());
        for (field, (&seed, &position)) in self.seeds.iter().zip(&table.columns).enumerate() {
            value::ids(cells.get(position), seed, comma, |id| self.ids.push(id))
                .map_err(|error| error.in_column(&self.names[field]))?;
            batch.offsets.push(self.ids.len() as u32);
        }
        for (number, (column, &position)) in self.numeric.iter().zip(&table.columns[fields..]).enumerate() {
            let cell = cells.get(position);
            batch.numeric.push(match value::number(cell, comma) {
                Number::Missing => 0.0,
                Number::Count(count) if count < SMALL_COUNTS as u64 => column.small_counts[count as usize],
                Number::Count(count) => column.scale.apply(count as f64),
                Number::Real(real) => column.scale.apply(real),
                Number::Text => {
                    return Err(value::not_a_number(cell.text).in_column(&self.names[fields + number]));
                }
            });
        }
        Ok(cells)
    }

    fn push_libsvm(&mut self, record: &[u8], batch: &mut Batch) -> Result<()> {
        if self.labelled {
            batch.labels.push(value::label(libsvm::label(record))?.max(0).into());
        }
        libsvm::features(record, |feature| {
            self.ids.push(feature.id(self.seeds[0]));
            batch.weights.push(match self.feature_scales.get(feature.index as usize) {
                Some(Some(scale)) => scale.apply(feature.value),
                _ => damped(feature.value),
            });
        })?;
        batch.offsets.push(self.ids.len() as u32);
        Ok(())
    }

    pub fn finish(&mut self, batch: &mut Batch) -> Result<()> {
        const FREE: u32 = u32::MAX;
        if self.ids.len() >= FREE as usize {
            return Err(DataError::input("a batch holds 2^32 values or more; lower --batch-size"));
        }
        if batch.weights.iter().all(|&weight| weight == 1.0) {
            batch.weights.clear();
        }
        // Ids are hashes already, so their low bits choose the slot.
        let mask = (2 * self.ids.len()).next_power_of_two() - 1;
        self.slots.clear();
        self.slots.resize(mask + 1, FREE);
        batch.entries.extend(self.ids.iter().map(|&id| {
            let mut slot = id as usize & mask;
            loop {
                match self.slots[slot] {
                    FREE => {
                        self.slots[slot] = batch.ids.len() as u32;
                        batch.ids.push(id);
                        return self.slots[slot];
                    }
                    position if batch.ids[position as usize] == id => return position,
                    _ => slot = (slot + 1) & mask,
                }
            }
        }));
        Ok(())
    }
}

/// The weight of a libsvm feature that has no scale of its own.
fn damped(value: f64) -> f32 {
    if value.abs() <= 1.0 {
        value as f32
    } else {
        (1.0 + value.abs().ln()).min(SCALED_MAX).copysign(value) as f32
    }
}
