//! How the columns of a data set become a model's inputs.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::error::{listed, printable, quoted};
use super::layout::Wanted;
use super::{DataError, Result};
use crate::Shape;

/// Covers the stored form, the hashing of ids and the meaning of a scale.
const VERSION: u32 = 1;
/// No scaled value is further from zero.
pub(super) const SCALED_MAX: f64 = 8.0;

/// The inputs chosen for a data set, and their scaling. It is saved with a model.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Schema {
    version: u32,
    pub(super) inputs: Inputs,
    warnings: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Inputs {
    Table { label: String, categories: Vec<Category>, numeric: Vec<Numeric>, ignored: Vec<String> },
    Libsvm { distinct: u64, scales: Vec<FeatureScale> },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Category {
    pub name: String,
    /// An estimate, for people to read.
    pub distinct: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Numeric {
    pub name: String,
    pub scale: Scale,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct FeatureScale {
    pub index: u16,
    pub scale: Scale,
}

/// Maps `x`, or its signed logarithm if `log`, to `(x - center) * factor`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Scale {
    pub log: bool,
    pub center: f64,
    pub factor: f64,
}

impl Scale {
    pub fn apply(&self, value: f64) -> f32 {
        let value = if self.log { signed_log(value) } else { bounded(value) };
        ((value - self.center) * self.factor).clamp(-SCALED_MAX, SCALED_MAX) as f32
    }
}

pub(super) fn signed_log(value: f64) -> f64 {
    // `ln` is the faster, and as accurate away from zero.
    let size = value.abs();
    if size < 1.0 { size.ln_1p() } else { (1.0 + size).ln() }.copysign(value)
}

/// Keeps sums of squares finite.
pub(super) fn bounded(value: f64) -> f64 {
    value.clamp(-1e100, 1e100)
}

impl Schema {
    pub(super) fn new(inputs: Inputs, warnings: Vec<String>) -> Self {
        Self { version: VERSION, inputs, warnings }
    }

    /// How many inputs of each kind a row has.
    pub fn shape(&self) -> Shape {
        match &self.inputs {
            Inputs::Table { categories, numeric, .. } => {
                Shape { fields: categories.len(), numeric: numeric.len() }
            }
            Inputs::Libsvm { .. } => Shape { fields: 1, numeric: 0 },
        }
    }

    /// What looked wrong in the training data, one sentence each, ready to print.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    pub(super) fn warn(&mut self, warning: String) {
        self.warnings.push(warning);
    }

    pub(super) fn check_version(&self) -> Result<()> {
        if self.version == VERSION {
            return Ok(());
        }
        Err(DataError::input(format!(
            "the model's schema has version {}, but this build reads version {VERSION}; \
             use the release of farpull that saved it",
            self.version
        )))
    }

    /// The categories, then the numeric columns.
    pub(super) fn wanted(&self) -> Wanted {
        match &self.inputs {
            Inputs::Table { label, categories, numeric, .. } => {
                let names = categories.iter().map(|c| &c.name).chain(numeric.iter().map(|c| &c.name));
                Wanted { label: label.clone(), columns: names.cloned().collect(), ..Wanted::default() }
            }
            Inputs::Libsvm { .. } => Wanted { libsvm: true, ..Wanted::default() },
        }
    }
}

impl fmt::Display for Schema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.inputs {
            Inputs::Libsvm { distinct, scales } => {
                write!(f, "libsvm: about {distinct} features, {} rescaled", scales.len())
            }
            Inputs::Table { label, categories, numeric, ignored } => {
                write!(f, "label: {}", quoted(label))?;
                let categories =
                    categories.iter().map(|c| format!("{} ({})", printable(&c.name), c.distinct));
                write_group(f, "categories (estimated distinct values)", categories)?;
                let log = |scale: Scale| if scale.log { " (log)" } else { "" };
                write_group(f, "numeric", numeric.iter().map(|c| printable(&c.name) + log(c.scale)))?;
                write_group(f, "ignored", (!ignored.is_empty()).then(|| listed(ignored)).into_iter())
            }
        }
    }
}

fn write_group(f: &mut fmt::Formatter<'_>, title: &str, items: impl Iterator<Item = String>) -> fmt::Result {
    let items: Vec<String> = items.collect();
    if items.is_empty() { Ok(()) } else { write!(f, "\n{title}: {}", items.join(", ")) }
}
