//! Reads CSV, TSV and libsvm files into [`Batch`](crate::Batch)es; `docs/data.md` is the manual.
//!
//! [`scan`] checks every line and chooses a [`Schema`]; a [`Loader`] then reads the resulting
//! [`Dataset`] epoch by epoch. [`Stream`] reads unlabelled rows in one pass, for prediction.

mod cells;
mod dataset;
mod encode;
mod error;
mod infer;
mod layout;
mod libsvm;
mod loader;
mod order;
mod pool;
mod records;
mod scan;
mod schema;
mod source;
mod stats;
mod stream;
mod survey;
mod value;

pub use dataset::Dataset;
pub use error::DataError;
pub use loader::{Loader, Plan};
pub use scan::{Options, scan, scan_with_schema};
pub use schema::Schema;
pub use stream::Stream;

type Result<T> = std::result::Result<T, DataError>;

const LINE_BYTES_MAX: usize = 4 << 20;
const COLUMNS_MAX: usize = 10_000;
const FIELD_VALUES_MAX: usize = 65_536;
