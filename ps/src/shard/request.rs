//! Reading a worker's piece.

use super::placed::Placed;
use crate::wire::piece::{Malformed, Reader, RequestHeader, SectionHeader, Verb};

pub(super) struct Section<'a> {
    pub(super) verb: Verb,
    pub(super) table: usize,
    pub(super) ids: &'a [u64],
    /// Empty in a pull.
    pub(super) values: &'a [f32],
}

pub(super) struct Request<'a> {
    pub(super) header: RequestHeader,
    reader: Reader<'a>,
}

impl<'a> Request<'a> {
    pub(super) fn parse(piece: &'a [u8], sequence: u64) -> Result<Self, Malformed> {
        let mut reader = Reader(piece);
        let header: RequestHeader = reader.value()?;
        if header.sequence != sequence {
            return Err(Malformed("a piece is out of sequence"));
        }
        Ok(Self { header, reader })
    }

    pub(super) fn next_section(&mut self, tables: &[Placed]) -> Result<Option<Section<'a>>, Malformed> {
        let Some(left) = self.header.sections.checked_sub(1) else { return Ok(None) };
        self.header.sections = left;
        let SectionHeader { verb, table, count } = self.reader.value()?;
        let verb = Verb::from_code(verb).ok_or(Malformed("a section is of no known kind"))?;
        let dim = tables.get(table as usize).ok_or(Malformed("a section names no table"))?.dim();
        let ids = self.reader.slice(count as usize)?;
        let values = self.reader.slice(if verb == Verb::Pull { 0 } else { ids.len() * dim })?;
        Ok(Some(Section { verb, table: table as usize, ids, values }))
    }
}
