//! Parses a libsvm line: `LABEL [qid:N] INDEX:VALUE... [# comment]`.

use memchr::memchr;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::cells::Cell;
use super::error::quoted;
use super::value::{self, Number};
use super::{DataError, FIELD_VALUES_MAX, Result};

/// The name of the one field, which seeds its ids.
pub(super) const FIELD_NAME: &str = "features";
/// Features with an index below this get a scale of their own. Data with raw measurements has few
/// features, and a bound keeps the schema small for data that has millions.
pub(super) const SCALED_FEATURES: u64 = 4096;

pub(super) struct Feature<'a> {
    pub index: u64,
    pub value: f64,
    digits: &'a [u8],
}

impl Feature<'_> {
    pub fn id(&self, seed: u64) -> u64 {
        let zeros = self.digits.iter().take_while(|&&digit| digit == b'0').count();
        xxh3_64_with_seed(&self.digits[zeros.min(self.digits.len() - 1)..], seed)
    }
}

fn tokens(record: &[u8]) -> impl Iterator<Item = &[u8]> {
    let content = &record[..memchr(b'#', record).unwrap_or(record.len())];
    content.split(u8::is_ascii_whitespace).filter(|token| !token.is_empty())
}

/// Whether the first record of a file is libsvm rather than a header or a title.
pub(super) fn recognises(record: &[u8]) -> bool {
    let numeric = |text: &[u8]| fast_float2::parse::<f64, _>(text).is_ok();
    let pair = |token: &[u8]| {
        memchr(b':', token).is_some_and(|colon| numeric(&token[..colon]) || &token[..colon] == b"qid")
    };
    let mut tokens = tokens(record);
    match (tokens.next(), tokens.next()) {
        (Some(first), None) => numeric(first) || pair(first),
        (Some(first), Some(second)) => {
            (value::label(first).is_ok() || numeric(first) || pair(first)) && pair(second)
        }
        (None, _) => false,
    }
}

/// The text of the label; empty if the line starts with a feature.
pub(super) fn label(record: &[u8]) -> &[u8] {
    tokens(record).next().filter(|token| !token.contains(&b':')).unwrap_or_default()
}

/// Calls `each` with every feature that is neither zero nor missing.
pub(super) fn features(record: &[u8], mut each: impl FnMut(Feature<'_>)) -> Result<()> {
    let labels = usize::from(!label(record).is_empty());
    for (position, token) in tokens(record).skip(labels).filter(|t| !t.starts_with(b"qid:")).enumerate() {
        if position == FIELD_VALUES_MAX {
            return Err(value::too_many_values());
        }
        let colon = token.iter().position(|&byte| byte == b':').ok_or_else(|| malformed(token))?;
        let (digits, text) = (&token[..colon], &token[colon + 1..]);
        let index = whole_number(digits).filter(|_| !text.is_empty()).ok_or_else(|| malformed(token))?;
        let value = match value::number(Cell::new(text), false) {
            Number::Count(count) => count.into(),
            Number::Real(real) => real,
            Number::Missing => 0.0,
            Number::Text => return Err(malformed(token)),
        };
        if value != 0.0 {
            each(Feature { index, value, digits });
        }
    }
    Ok(())
}

fn whole_number(digits: &[u8]) -> Option<u64> {
    let append =
        |sum: u64, &digit: &u8| sum.checked_mul(10)?.checked_add(char::from(digit).to_digit(10)?.into());
    digits.iter().try_fold(0, append).filter(|_| !digits.is_empty())
}

fn malformed(token: &[u8]) -> DataError {
    DataError::input(format!("{} is not a libsvm feature; write INDEX:VALUE, as in 12:0.5", quoted(token)))
}
