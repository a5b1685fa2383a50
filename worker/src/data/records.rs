//! Cuts text into records: lines, except that a quoted cell may span several.

use memchr::{memchr, memchr2, memchr3};
use serde::{Deserialize, Serialize};

use super::source::Bytes;
use super::{DataError, LINE_BYTES_MAX, Result};

pub(super) const SEPARATORS: [u8; 4] = *b",\t;|";
const BUFFER_BYTES: usize = 64 << 10;

/// What it takes to tell where a record ends, and whether it holds a row.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Framing {
    /// The top of a file, where the separator is not known yet.
    Unknown,
    /// In a labelled table, a line of empty cells is a spreadsheet's blank row. Without labels it
    /// is a row whose values are all missing, and it is owed a prediction.
    Table { separator: u8, labelled: bool },
    /// No quoting; `#` starts a comment.
    Libsvm,
}

impl Framing {
    fn opens_quote(self, before: &[u8]) -> bool {
        match (self, before.iter().rfind(|&&byte| byte != b' ')) {
            (Self::Libsvm, _) => false,
            (Self::Unknown, _) if before.starts_with(b"#") => false,
            (_, None) => true,
            (Self::Unknown, Some(byte)) => SEPARATORS.contains(byte),
            (Self::Table { separator, .. }, Some(&byte)) => byte == separator,
        }
    }

    fn is_blank(self, text: &[u8]) -> bool {
        // 0x1a is the end-of-file mark of old Windows tools.
        let space = |byte: u8| matches!(byte, b' ' | b'\t' | 0x1a);
        match self {
            Self::Unknown => text.iter().all(|&byte| space(byte)),
            Self::Libsvm => text.iter().find(|&&byte| !space(byte)).is_none_or(|&byte| byte == b'#'),
            Self::Table { separator, labelled: true } => {
                text.iter().all(|&byte| space(byte) || byte == separator || byte == b'"')
            }
            Self::Table { separator, .. } => text.iter().all(|&byte| space(byte) && byte != separator),
        }
    }
}

pub(super) struct Record<'a> {
    /// Without its line ending.
    pub text: &'a [u8],
    /// The line on which it begins, counted from 1.
    pub line: u64,
    /// Bytes before it in the stream.
    pub offset: u64,
}

/// How far a record reaches.
enum Extent {
    Whole { bytes: usize, ending: usize, inner_lines: u64 },
    Partial { in_quote: bool },
}

pub(super) struct Records {
    pub framing: Framing,
    text: Bytes,
    buffer: Vec<u8>,
    /// `buffer[start..end]` is read but not yet returned.
    start: usize,
    end: usize,
    exhausted: bool,
    buffer_offset: u64,
    line: u64,
    /// `start` and `line` of the record last returned.
    previous: (usize, u64),
}

impl Records {
    pub fn new(text: Bytes, framing: Framing) -> Self {
        Self::with_buffer(text, framing, Vec::new())
    }

    /// Reuses the buffer of a finished reader.
    pub fn with_buffer(text: Bytes, framing: Framing, mut buffer: Vec<u8>) -> Self {
        buffer.resize(BUFFER_BYTES, 0);
        buffer.shrink_to_fit();
        let (start, end, previous) = (0, 0, (0, 1));
        Self { framing, text, buffer, start, end, exhausted: false, buffer_offset: 0, line: 1, previous }
    }

    pub fn into_buffer(self) -> Vec<u8> {
        self.buffer
    }

    /// The next record that is not blank.
    pub fn next(&mut self) -> Result<Option<Record<'_>>> {
        loop {
            if self.start == self.end && self.exhausted {
                return Ok(None);
            }
            match self.measure() {
                Extent::Whole { bytes, .. } if bytes > LINE_BYTES_MAX => return Err(self.too_long(false)),
                Extent::Whole { bytes, ending, inner_lines } => {
                    let (start, line) = (self.start, self.line);
                    self.start += bytes + ending;
                    self.line += 1 + inner_lines;
                    if !self.framing.is_blank(&self.buffer[start..start + bytes]) {
                        self.previous = (start, line);
                        let offset = self.buffer_offset + start as u64;
                        return Ok(Some(Record { text: &self.buffer[start..start + bytes], line, offset }));
                    }
                }
                Extent::Partial { in_quote }
                    if self.exhausted || self.end - self.start > LINE_BYTES_MAX + 1 =>
                {
                    return Err(self.too_long(in_quote));
                }
                Extent::Partial { .. } => self.refill()?,
            }
        }
    }

    /// Makes `next` return again the record that it has just returned.
    pub fn put_back(&mut self) {
        (self.start, self.line) = self.previous;
    }

    fn measure(&self) -> Extent {
        let text = &self.buffer[self.start..self.end];
        let (mut at, mut inner_lines) = (0, 0);
        while let Some(found) = memchr3(b'\n', b'\r', b'"', &text[at..]) {
            at += found;
            match text[at..] {
                [b'"', ..] if self.framing.opens_quote(&text[..at]) => {
                    let Some(inside) = closing_quote(&text[at + 1..]) else {
                        return Extent::Partial { in_quote: true };
                    };
                    inner_lines += count_line_ends(&text[at + 1..][..inside]);
                    at += inside + 2;
                }
                [b'"', ..] => at += 1,
                [b'\r'] if !self.exhausted => return Extent::Partial { in_quote: false },
                [b'\r', b'\n', ..] => return Extent::Whole { bytes: at, ending: 2, inner_lines },
                _ => return Extent::Whole { bytes: at, ending: 1, inner_lines },
            }
        }
        if self.exhausted {
            Extent::Whole { bytes: text.len(), ending: 0, inner_lines }
        } else {
            Extent::Partial { in_quote: false }
        }
    }

    /// Reads at least as much as is pending, so that measuring a long record again stays linear.
    fn refill(&mut self) -> Result<()> {
        self.buffer.copy_within(self.start..self.end, 0);
        self.buffer_offset += self.start as u64;
        (self.start, self.end) = (0, self.end - self.start);
        let wanted = (2 * self.end + 1).min(LINE_BYTES_MAX + 2);
        if self.buffer.len() < wanted {
            self.buffer.resize(wanted, 0);
        }
        while self.end < wanted && !self.exhausted {
            match self.text.read(&mut self.buffer[self.end..]) {
                Ok(0) => self.exhausted = true,
                Ok(bytes) => self.end += bytes,
                Err(error) if error.kind() == std::io::ErrorKind::Interrupted => {}
                Err(error) => return Err(DataError::io(error)),
            }
        }
        Ok(())
    }

    fn too_long(&self, in_quote: bool) -> DataError {
        let limit = LINE_BYTES_MAX >> 20;
        let cause = if in_quote {
            let reach =
                if self.exhausted { "never closed".into() } else { format!("still open after {limit} MiB") };
            format!(
                "a quote opened in this row is {reach}; close it, and write a quote inside a value as \"\""
            )
        } else {
            format!(
                "the line is longer than the limit of {limit} MiB; check that the file has one row a line"
            )
        };
        DataError::input(cause).at_line(self.line)
    }
}

/// The position of the quote that ends a quoted cell, given the text after the one that opens it.
pub(super) fn closing_quote(text: &[u8]) -> Option<usize> {
    let mut at = 0;
    loop {
        at += memchr(b'"', &text[at..])?;
        if text.get(at + 1) != Some(&b'"') {
            return Some(at);
        }
        at += 2;
    }
}

fn count_line_ends(text: &[u8]) -> u64 {
    if memchr2(b'\n', b'\r', text).is_none() {
        return 0;
    }
    let ends = |&at: &usize| text[at] == b'\n' || (text[at] == b'\r' && text.get(at + 1) != Some(&b'\n'));
    (0..text.len()).filter(ends).count() as u64
}
