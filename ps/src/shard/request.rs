//! Reading a worker's piece, and writing the reply to it.

use farpull_transport::{Batch, Span, Transport};

use super::table::Table;
use crate::index::ABSENT;
use crate::wire::piece::{
    Malformed, Reader, ReplyHeader, RequestHeader, SectionHeader, SlabKey, Verb, Writer, padded,
};
use crate::wire::{Destination, PIECE_BYTES, Slot};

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

    pub(super) fn next_section(&mut self, tables: &[Table]) -> Result<Option<Section<'a>>, Malformed> {
        let Some(left) = self.header.sections.checked_sub(1) else { return Ok(None) };
        self.header.sections = left;
        let SectionHeader { verb, table, count } = self.reader.value()?;
        let verb = Verb::from_code(verb).ok_or(Malformed("a section is of no known kind"))?;
        let dim = tables.get(table as usize).ok_or(Malformed("a section names no table"))?.dim;
        let ids = self.reader.slice(count as usize)?;
        let values = self.reader.slice(if verb == Verb::Pull { 0 } else { ids.len() * dim })?;
        Ok(Some(Section { verb, table: table as usize, ids, values }))
    }
}

/// A reply in the making. The batch's buffer is laid out like the piece, and whatever is not sent straight
/// from table memory is sent from there.
pub(super) struct Reply<'a> {
    batch: &'a mut Batch,
    destination: &'a mut Destination,
    /// Bytes laid out, and how many of them are in the gather list.
    len: usize,
    listed: usize,
    gather_from_bytes: usize,
    slots: &'a mut Vec<u32>,
}

/// Rows this wide go by a gather list over table memory; narrower ones are copied into one block first.
/// A NIC or the kernel pays tens of nanoseconds for each entry of a list.
pub(super) fn gather_from_bytes(transport: Transport) -> usize {
    if transport == Transport::Shm { 1024 } else { 2048 }
}

impl<'a> Reply<'a> {
    pub(super) fn begin(
        batch: &'a mut Batch,
        destination: &'a mut Destination,
        header: ReplyHeader,
        keys: &[SlabKey],
        gather_from_bytes: usize,
        slots: &'a mut Vec<u32>,
    ) -> Self {
        batch.clear();
        let mut writer = Writer::new(batch.buffer_mut());
        *writer.value() = ReplyHeader { keys: keys.len() as u32, ..header };
        writer.slice(keys.len()).copy_from_slice(keys);
        Self { len: writer.len(), listed: 0, batch, destination, gather_from_bytes, slots }
    }

    pub(super) fn add_rows(&mut self, table: &Table, ids: &[u64]) -> Result<(), Malformed> {
        let row_bytes = table.dim * size_of::<f32>();
        let rows_start = self.len + padded(ids.len() * size_of::<u32>());
        let end = rows_start + padded(ids.len() * row_bytes);
        if end > PIECE_BYTES {
            return Err(Malformed("a piece asks for more rows than its reply holds"));
        }
        self.slots.resize(ids.len(), ABSENT);
        table.find(ids, self.slots);
        let mut writer = Writer::new(&mut self.batch.buffer_mut()[self.len..]);
        writer.slice(ids.len()).copy_from_slice(self.slots);
        let rows = writer.slice(ids.len() * table.dim);
        self.len = end;
        if row_bytes < self.gather_from_bytes {
            table.gather(ids, self.slots, rows);
            return Ok(());
        }
        let absent =
            rows.chunks_exact_mut(table.dim).zip(ids).zip(&*self.slots).filter(|(_, slot)| **slot == ABSENT);
        absent.for_each(|((row, &id), _)| table.initializer.fill(id, row));
        let rows = self.slots.iter().enumerate().map(|(position, &slot)| match slot {
            ABSENT => {
                Span::Buffer(rows_start + position * row_bytes..rows_start + (position + 1) * row_bytes)
            }
            slot => {
                let (region, bytes) = table.slabs.locate(Slot(slot));
                Span::Region(region, bytes)
            }
        });
        let rows_end = rows_start + ids.len() * row_bytes;
        let spans = std::iter::once(Span::Buffer(self.listed..rows_start)).chain(rows);
        self.destination.append(self.batch, rows_end - self.listed, spans).map_err(|_| SMALL_INBOX)?;
        self.listed = rows_end;
        Ok(())
    }

    pub(super) fn end(self) -> Result<(), Malformed> {
        self.destination
            .append(self.batch, self.len - self.listed, Some(self.listed..self.len))
            .map_err(|_| SMALL_INBOX)
    }
}

const SMALL_INBOX: Malformed = Malformed("its inbox cannot take a reply");
