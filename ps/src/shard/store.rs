//! One owner's tables, and what workers can ask of them.

use std::sync::Arc;

use farpull_transport::{Connection, Endpoint};

use super::budget::Budget;
use super::table::Table;
use crate::wire::call::{self, Call, Declaration};
use crate::wire::piece::SlabKey;

const TABLES_MAX: usize = 65_536;

pub(super) struct Store {
    pub(super) tables: Vec<Table>,
    /// The key of every slab, in the order in which workers are told of them.
    pub(super) keys: Vec<SlabKey>,
    keys_listed: Vec<usize>,
    shard: usize,
    endpoint: Endpoint,
    budget: Arc<Budget>,
}

impl Store {
    pub(super) fn new(shard: usize, endpoint: Endpoint, budget: Arc<Budget>) -> Self {
        Self { tables: Vec::new(), keys: Vec::new(), keys_listed: Vec::new(), shard, endpoint, budget }
    }

    /// Lists any slabs that a table has gained.
    #[inline]
    pub(super) fn list_keys(&mut self, table: usize) {
        while let Some(key) = self.tables[table].slabs.key(self.keys_listed[table]) {
            self.keys.push(SlabKey { table: table as u32, key: key.to_bytes() });
            self.keys_listed[table] += 1;
        }
    }

    pub(super) fn answer(
        &mut self,
        call: Call,
        worker: &mut Connection,
    ) -> Result<(), farpull_transport::Error> {
        match call {
            Call::Declare(declaration) => call::send(worker, &self.declare(declaration)),
            Call::Census { table } => call::send(worker, &self.table(table).map(Table::census)),
            Call::Scan { table, from } => {
                call::send(worker, &self.table(table).map(|table| table.scan(from)))
            }
        }
    }

    fn table(&self, number: u32) -> Result<&Table, String> {
        self.tables.get(number as usize).ok_or_else(|| format!("there is no table number {number}"))
    }

    fn declare(&mut self, declaration: Declaration) -> Result<u32, String> {
        let name = &declaration.spec.name;
        if let Some(number) = self.tables.iter().position(|table| table.declaration.spec.name == *name) {
            return declaration.check_same(&self.tables[number].declaration).map(|()| number as u32);
        }
        if self.tables.len() == TABLES_MAX {
            return Err(format!("cannot make table {name:?}: a job has at most {TABLES_MAX} tables"));
        }
        let table = Table::new(declaration, self.shard, &self.endpoint, &self.budget);
        self.tables.push(table.map_err(|error| error.to_string())?);
        self.keys_listed.push(0);
        Ok(self.tables.len() as u32 - 1)
    }
}
