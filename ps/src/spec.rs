//! What a table is, apart from its rows.

use farpull_kernels::Optimizer;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::Error;
use crate::hash::mix;

/// The widest row, so that one always fits a piece of a request.
pub(crate) const DIM_MAX: usize = 8192;
const NAME_BYTES_MAX: usize = 256;
const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// A row's values before its first update.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Init {
    /// All zero.
    Zeros,
    /// Uniform in `[-scale, scale)`: a function of the seed, the table's name and the id alone.
    Uniform {
        /// The largest magnitude.
        scale: f32,
        /// The job's seed.
        seed: u64,
    },
}

/// A table that maps any 64-bit id to a row of floats.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TableSpec {
    /// Workers that declare the same name share the table.
    pub name: String,
    /// Floats in a row: 1 to 8,192.
    pub dim: usize,
    /// What the shard does with a gradient.
    pub optimizer: Optimizer,
    /// A row's first values.
    pub init: Init,
}

impl TableSpec {
    /// A table whose rows start as zeros.
    pub fn new(name: &str, dim: usize, optimizer: Optimizer) -> Self {
        Self { name: name.into(), dim, optimizer, init: Init::Zeros }
    }

    /// The same table with other first values.
    pub fn with_init(self, init: Init) -> Self {
        Self { init, ..self }
    }

    /// Fills `row` with what `id` has until it is first updated.
    pub fn first_values(&self, id: u64, row: &mut [f32]) {
        self.initializer().fill(id, row);
    }

    pub(crate) fn initializer(&self) -> Initializer {
        match self.init {
            Init::Zeros => Initializer { scale: 0.0, key: 0 },
            Init::Uniform { scale, seed } => {
                Initializer { scale, key: xxh3_64_with_seed(self.name.as_bytes(), seed) }
            }
        }
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        let cause = if !(1..=NAME_BYTES_MAX).contains(&self.name.len()) {
            format!("its name must have 1 to {NAME_BYTES_MAX} bytes")
        } else if !(1..=DIM_MAX).contains(&self.dim) {
            format!("rows of {} floats are outside the limits of 1 and {DIM_MAX}", self.dim)
        } else if !(0.0..=1e6).contains(&self.initializer().scale) {
            "the scale of its first values must be between 0 and 1e6".into()
        } else if let Err(error) = self.optimizer.validate() {
            error.to_string()
        } else {
            return Ok(());
        };
        let name: String = self.name.chars().take(NAME_BYTES_MAX).collect();
        Err(Error::Invalid(format!("cannot make table {name:?}: {cause}")))
    }
}

/// An [`Init`] with its table's name hashed in.
#[derive(Clone, Copy)]
pub(crate) struct Initializer {
    pub(crate) scale: f32,
    pub(crate) key: u64,
}

impl Initializer {
    #[inline]
    pub(crate) fn fill(self, id: u64, row: &mut [f32]) {
        if self.scale == 0.0 {
            return row.fill(0.0);
        }
        let mut state = mix(id ^ self.key);
        for pair in row.chunks_mut(2) {
            state = state.wrapping_add(GOLDEN_RATIO);
            let bits = mix(state);
            for (value, half) in pair.iter_mut().zip([bits as u32, (bits >> 32) as u32]) {
                *value = self.scale * ((half >> 8) as f32 / (1 << 23) as f32 - 1.0);
            }
        }
    }
}
