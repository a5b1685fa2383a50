//! Cuts a record of a table into cells: unquoted, trimmed and in UTF-8.

use encoding_rs::WINDOWS_1252;
use memchr::{memchr, memchr3};

use super::records::closing_quote;
use super::{COLUMNS_MAX, DataError, Result};

// The kinds of byte that a cell holds. They are gathered while it is cut out, so that most cells
// are understood without a second look.
pub(super) const DIGIT: u8 = 1;
/// A sign, point or comma.
pub(super) const MARK: u8 = 2;
pub(super) const EXPONENT: u8 = 4;
/// A hexadecimal letter other than `e`.
pub(super) const HEX: u8 = 8;
pub(super) const OTHER: u8 = 16;
pub(super) const BAR: u8 = 32;
/// A quote, space, control character or part of a character beyond ASCII: the cell needs cleaning.
const UNTIDY: u8 = 64;

const KINDS: [u8; 256] = {
    let mut kinds = [0; 256];
    let mut byte = 0;
    while byte < 256 {
        kinds[byte] = match byte as u8 {
            b'0'..=b'9' => DIGIT,
            b'+' | b'-' | b'.' | b',' => MARK,
            b'e' | b'E' => EXPONENT,
            b'a'..=b'f' | b'A'..=b'F' => HEX,
            b'|' => BAR | OTHER,
            0..=b' ' | b'"' | 0x80.. => UNTIDY | OTHER,
            _ => OTHER,
        };
        byte += 1;
    }
    kinds
};

#[derive(Clone, Copy)]
pub(super) struct Cell<'a> {
    pub text: &'a [u8],
    pub kinds: u8,
}

impl<'a> Cell<'a> {
    pub fn new(text: &'a [u8]) -> Self {
        Self { text, kinds: text.iter().fold(0, |kinds, &byte| kinds | KINDS[usize::from(byte)]) }
    }
}

#[derive(Clone, Copy)]
struct Span {
    start: u32,
    end: u32,
    kinds: u8,
    /// Whether the span is of `Splitter::cleaned` instead of the record.
    cleaned: bool,
}

/// Holds the buffers that splitting needs.
#[derive(Default)]
pub(super) struct Splitter {
    spans: Vec<Span>,
    cleaned: Vec<u8>,
    unquoted: Vec<u8>,
}

pub(super) struct Cells<'a> {
    record: &'a [u8],
    spans: &'a [Span],
    cleaned: &'a [u8],
}

impl<'a> Cells<'a> {
    pub fn len(&self) -> usize {
        self.spans.len()
    }

    #[inline]
    pub fn get(&self, position: usize) -> Cell<'a> {
        let Span { start, end, kinds, cleaned } = self.spans[position];
        let text = if cleaned { self.cleaned } else { self.record };
        Cell { text: &text[start as usize..end as usize], kinds }
    }
}

impl Splitter {
    pub fn split<'a>(&'a mut self, record: &'a [u8], separator: u8) -> Result<Cells<'a>> {
        self.spans.clear();
        self.cleaned.clear();
        let mut start = 0;
        while start <= record.len() {
            if self.spans.len() == COLUMNS_MAX {
                return Err(DataError::input(format!(
                    "the line has more than the limit of {COLUMNS_MAX} columns; write wide data as libsvm"
                )));
            }
            let (mut end, mut kinds) = (start, 0);
            while end < record.len() && record[end] != separator {
                kinds |= KINDS[usize::from(record[end])];
                end += 1;
            }
            if kinds & UNTIDY == 0 {
                self.spans.push(Span { start: start as u32, end: end as u32, kinds, cleaned: false });
            } else {
                end = start + self.push_untidy(&record[start..], end - start, separator)?;
            }
            start = end + 1;
        }
        Ok(Cells { record, spans: &self.spans, cleaned: &self.cleaned })
    }

    /// Adds the cell at the start of `rest`, which is `bare_bytes` long unless it is quoted.
    /// Returns its length.
    #[inline(never)]
    fn push_untidy(&mut self, rest: &[u8], bare_bytes: usize, separator: u8) -> Result<usize> {
        let (text, bytes) = match quoted_cell(rest, separator)? {
            Some((inside, bytes)) => (unescape(inside, &mut self.unquoted), bytes),
            None => (&rest[..bare_bytes], bare_bytes),
        };
        if text.contains(&0) {
            return Err(DataError::input("the line holds a zero byte: the file is damaged, or is not text"));
        }
        let start = self.cleaned.len();
        let padding = |c: char| c.is_whitespace() || c == '\u{feff}';
        match str::from_utf8(text) {
            Ok(text) => self.cleaned.extend(text.trim_matches(padding).as_bytes()),
            Err(_) => {
                let (text, _) = WINDOWS_1252.decode_without_bom_handling(text);
                self.cleaned.extend(text.trim_matches(padding).as_bytes());
            }
        }
        let kinds = Cell::new(&self.cleaned[start..]).kinds;
        self.spans.push(Span { start: start as u32, end: self.cleaned.len() as u32, kinds, cleaned: true });
        Ok(bytes)
    }
}

/// The text between the quotes and the cell's whole length, if `rest` starts with a quoted cell.
fn quoted_cell(rest: &[u8], separator: u8) -> Result<Option<(&[u8], usize)>> {
    let spaces = rest.iter().take_while(|&&byte| byte == b' ').count();
    let Some(opened) = rest[spaces..].strip_prefix(b"\"") else { return Ok(None) };
    if let Some(close) = closing_quote(opened) {
        let (inside, after) = (&opened[..close], &opened[close + 1..]);
        let trailing = memchr(separator, after).unwrap_or(after.len());
        if after[..trailing].trim_ascii().is_empty() {
            return Ok(Some((inside, spaces + close + 2 + trailing)));
        }
        // As in `"Heroes" (live)`: the quotes are part of the value, and hide no cell or row.
        if memchr3(separator, b'\n', b'\r', inside).is_none() {
            return Ok(None);
        }
    }
    Err(DataError::input(
        "a quote opened in this row is not closed at the end of its value; \
         close it, and write a quote inside a value as \"\"",
    ))
}

/// Undoubles quotes, and makes every line ending a line feed.
fn unescape<'a>(inside: &[u8], out: &'a mut Vec<u8>) -> &'a [u8] {
    out.clear();
    let mut bytes = inside.iter().copied().peekable();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => _ = bytes.next(),
            b'\r' => _ = bytes.next_if_eq(&b'\n'),
            _ => {}
        }
        out.push(if byte == b'\r' { b'\n' } else { byte });
    }
    out
}
