//! Turns a file into a stream of text: decompresses it, decodes UTF-16 and drops a byte-order mark.

use std::fs::{self, File};
use std::io::{Cursor, Read};
use std::path::Path;

use encoding_rs::{Encoding, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use super::{DataError, Result};

pub(super) type Bytes = Box<dyn Read + Send>;

const HEAD_BYTES: u64 = 512;
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const UTF8_MARK: &[u8] = b"\xef\xbb\xbf";
const UNREADABLE: [(&[u8], &str); 8] = [
    (b"PK\x03\x04", "a zip archive or a spreadsheet"),
    (b"PAR1\x15", "a Parquet file"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd"),
    (b"BZh91AY", "compressed with bzip2"),
    (b"\xfd7zXZ", "compressed with xz"),
    (b"\xff\xfe\0\0", "UTF-32 text"),
    (b"\0\0\xfe\xff", "UTF-32 text"),
    (GZIP_MAGIC, "compressed twice"),
];

pub(super) struct Source {
    pub text: Bytes,
    /// Where `text` starts in the file, if its bytes are the file's own and so can be sought.
    pub file_offset: Option<u64>,
}

/// The size of a file that can be read more than once.
pub(super) fn regular_file_bytes(path: &Path) -> Result<u64> {
    let metadata = fs::metadata(path).map_err(DataError::io)?;
    if metadata.is_file() {
        Ok(metadata.len())
    } else if metadata.is_dir() {
        Err(directory())
    } else {
        Err(DataError::input(
            "this is a pipe or a device, but the data must be read more than once; save it to a file first",
        ))
    }
}

fn directory() -> DataError {
    DataError::input("this is a directory; name the files in it, as in DIRECTORY/*.csv")
}

pub(super) fn open(path: &Path) -> Result<Source> {
    if path.is_dir() {
        return Err(directory());
    }
    let mut rest: Bytes = Box::new(File::open(path).map_err(DataError::io)?);
    let mut head = read_head(&mut rest)?;
    let gzip = head.starts_with(GZIP_MAGIC);
    if gzip {
        rest = Box::new(MultiGzDecoder::new(Cursor::new(head).chain(rest)));
        head = read_head(&mut rest)?;
    }
    if let Some((_, what)) = UNREADABLE.iter().find(|(magic, _)| head.starts_with(magic)) {
        return Err(not_text(what));
    }
    if let Some(encoding) = utf16(&head) {
        let mut decoder = DecodeReaderBytesBuilder::new();
        let text = decoder.encoding(Some(encoding)).strip_bom(true).build(Cursor::new(head).chain(rest));
        return Ok(Source { text: Box::new(text), file_offset: None });
    }
    if head.contains(&0) {
        return Err(not_text("a binary file"));
    }
    let mark = if head.starts_with(UTF8_MARK) { UTF8_MARK.len() } else { 0 };
    let text = Box::new(Cursor::new(head.split_off(mark)).chain(rest));
    Ok(Source { text, file_offset: (!gzip).then_some(mark as u64) })
}

fn not_text(what: &str) -> DataError {
    DataError::input(format!("this is {what}; save it as CSV, TSV or libsvm text in UTF-8, plain or gzip"))
}

fn read_head(bytes: &mut Bytes) -> Result<Vec<u8>> {
    let mut head = Vec::new();
    bytes.take(HEAD_BYTES).read_to_end(&mut head).map_err(DataError::io)?;
    Ok(head)
}

fn utf16(head: &[u8]) -> Option<&'static Encoding> {
    match head {
        [0xff, 0xfe, ..] | [1..=127, 0, 1..=127, 0, 1..=127, 0, ..] => Some(UTF_16LE),
        [0xfe, 0xff, ..] | [0, 1..=127, 0, 1..=127, 0, 1..=127, ..] => Some(UTF_16BE),
        _ => None,
    }
}
