//! Chooses a schema from the tally of all rows.

use super::error::{printable, quoted};
use super::layout::Wanted;
use super::schema::{Category, FeatureScale, Inputs, Numeric};
use super::stats::{Distinct, Moments};
use super::survey::{ColumnTally, Expect, Tally};
use super::{DataError, Result, Schema};

/// Fewer values than this may all differ by chance.
const UNIQUE_WARNING_VALUES_MIN: u64 = 100;

pub(super) struct Findings {
    pub tally: Tally,
    pub distinct: Vec<Distinct>,
}

impl Findings {
    pub fn rows(&self) -> u64 {
        self.tally.labels.iter().map(|label| label.count).sum()
    }

    pub fn positives(&self) -> u64 {
        self.tally.labels[2].count
    }

    /// Refuses what no single row shows to be wrong.
    pub fn check_labels(&self) -> Result<()> {
        let [minus, zero, _] = &self.tally.labels;
        let rarer = if minus.count < zero.count { minus } else { zero };
        match &rarer.first {
            Some(example) => Err(example.locate(DataError::input(format!(
                "{} labels are -1 and {} are 0; use either 0 and 1, or -1 and 1",
                minus.count, zero.count
            )))),
            None => Ok(()),
        }
    }

    /// Beside `0,5`, a value such as `1.234` may well mean 1234.
    pub fn check_decimal_marks(&self) -> Result<()> {
        let columns = || self.tally.columns.iter().filter(|tally| tally.text.count == 0);
        let Some(comma) = columns().find_map(|tally| tally.comma_fractions.first.as_ref()) else {
            return Ok(());
        };
        let mut points = columns().filter_map(|tally| tally.point_fractions.first.as_ref());
        let Some(point) = points.find(|point| point.file == comma.file) else { return Ok(()) };
        Err(comma.locate(DataError::input(format!(
            "{} has a comma, but {} on line {} has a point; \
             use one decimal mark and no thousands separator",
            quoted(&comma.text),
            quoted(&point.text),
            point.line
        ))))
    }

    /// Whether the rows come in long runs of one label.
    pub fn is_sorted_by_label(&self) -> bool {
        let (rows, positives) = (self.rows() as f64, self.positives() as f64);
        let changes_if_shuffled = positives * (rows - positives) / rows;
        (self.tally.label_changes as f64) < (changes_if_shuffled / 100.0).floor()
    }

    pub fn schema(&self, wanted: &Wanted, expect: &[Expect], ignored: Vec<String>) -> Result<Schema> {
        let mut warnings = Vec::new();
        if self.positives() == 0 || self.positives() == self.rows() {
            warnings.push("every row has the same label, so there is nothing to learn".to_owned());
        }
        if wanted.libsvm {
            return Ok(Schema::new(self.libsvm_inputs(), warnings));
        }
        let (mut categories, mut numeric) = (Vec::new(), Vec::new());
        for (column, (name, tally)) in wanted.columns.iter().zip(&self.tally.columns).enumerate() {
            let name = name.clone();
            let is_numeric = is_numeric(tally, expect[column]).map_err(|error| error.in_column(&name))?;
            let distinct = self.distinct[column].estimate().min(tally.ids);
            let warning = if is_numeric { numeric_warning(tally) } else { category_warning(tally, distinct) };
            warnings.extend(warning.map(|warning| format!("column {} {warning}", quoted(&name))));
            if is_numeric {
                numeric.push(Numeric { name, scale: tally.numbers.standardising() });
            } else {
                categories.push(Category { name, distinct });
            }
        }
        Ok(Schema::new(Inputs::Table { label: wanted.label.clone(), categories, numeric, ignored }, warnings))
    }

    fn libsvm_inputs(&self) -> Inputs {
        // Centring treats an absent feature as average instead of zero: harmless only if that is rare.
        let is_dense = |moments: &Moments| moments.count * 100 >= self.rows() * 95 && !moments.is_constant();
        let scale = |(index, moments): (usize, &Moments)| FeatureScale {
            index: index as u16,
            scale: if is_dense(moments) { moments.standardising() } else { moments.normalising() },
        };
        let large =
            self.tally.features.iter().enumerate().filter(|(_, moments)| moments.largest_magnitude() > 1.0);
        Inputs::Libsvm { distinct: self.distinct[0].estimate(), scales: large.map(scale).collect() }
    }
}

fn is_numeric(tally: &ColumnTally, expect: Expect) -> Result<bool> {
    let fractions = tally.fractions();
    if let Some(example) = tally.dressed.first.as_ref().filter(|_| tally.dressed.count == tally.text.count) {
        return Err(example.locate(DataError::input(format!(
            "{} looks like a number with separators or a unit; write plain numbers such as 1234.5, \
             separate several values with |, or drop the column with --ignore",
            quoted(&example.text)
        ))));
    }
    if let Some(example) = &tally.text.first {
        let stray = tally.text.count <= (tally.numbers.count / 100).max(1) && tally.text.count < fractions;
        if !stray {
            return Ok(false);
        }
        return Err(example.locate(DataError::input(format!(
            "{} is not a number, but {} other values in the column are; \
             correct it, leave it blank, or drop the column with --ignore",
            quoted(&example.text),
            tally.numbers.count
        ))));
    }
    Ok(fractions > 0 || expect == Expect::Numbers)
}

fn numeric_warning(tally: &ColumnTally) -> Option<String> {
    tally.numbers.is_constant().then(|| "never varies, so it adds nothing; --ignore drops it".to_owned())
}

fn category_warning(tally: &ColumnTally, distinct: u64) -> Option<String> {
    let fractions = tally.fractions();
    if let Some(example) = tally.text.first.as_ref().filter(|_| fractions >= tally.text.count) {
        return Some(format!(
            "has fractions, but is read as categories because it also has text, such as {} in {}, line {}",
            quoted(&example.text),
            printable(&example.file),
            example.line
        ));
    }
    if tally.ids == 0 {
        return Some("is always blank; --ignore drops it".to_owned());
    }
    (tally.ids >= UNIQUE_WARNING_VALUES_MIN && distinct * 10 >= tally.ids * 9).then(|| {
        let or_numeric = if tally.text.count == 0 { ", and --numeric reads it as a quantity" } else { "" };
        format!(
            "has values that are nearly all different, which teach nothing; --ignore drops it{or_numeric}"
        )
    })
}
