//! One thread of a shard. It alone touches its partitions, so rows need no locks.

use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use farpull_transport::{Connection, Error as TransportError, Transport, Waiter};

use super::gpu::Outbox;
use super::held::Held;
use super::placed::Placed;
use super::reply::Reply;
use super::request::Request;
use super::step::Step;
use super::store::Store;
use crate::Error;
use crate::wire::piece::{ENDS_PUSH, KEYS_MAX, Malformed, PUSHES, ReplyHeader, Verb};
use crate::wire::{Mailbox, call};

const DEADLINE_CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// A worker's connection to this owner.
pub(super) struct Member {
    rank: usize,
    mailbox: Mailbox,
    step_timeout: Duration,
    /// Whether the piece in hand has been taken in, and only its reply is owed.
    owes_reply: bool,
    /// The last round in which it ended a push. Its reply waits until that round is published.
    pushed_round: Option<u64>,
    keys_told: usize,
    /// One for each GPU that the NIC reaches, if the worker came by RDMA.
    outboxes: Vec<Outbox>,
    /// Whether the held replies use them: the connection may have left RDMA since.
    uses_outboxes: bool,
}

impl Member {
    pub(super) fn new(rank: usize, mailbox: Mailbox, step_timeout: Duration, outboxes: Vec<Outbox>) -> Self {
        Self {
            rank,
            mailbox,
            step_timeout,
            owes_reply: false,
            pushed_round: None,
            keys_told: 0,
            outboxes,
            uses_outboxes: false,
        }
    }

    fn broke_protocol(&self, cause: impl Into<String>) -> Error {
        Error::Protocol {
            peer: format!("worker {} at {}", self.rank, self.mailbox.connection.peer()),
            cause: cause.into(),
        }
    }

    fn failed(&self, cause: TransportError) -> Error {
        Error::Worker { rank: self.rank, cause }
    }
}

impl AsMut<Connection> for Member {
    fn as_mut(&mut self) -> &mut Connection {
        &mut self.mailbox.connection
    }
}

/// What stops the work on a piece.
enum Fault {
    Malformed(Malformed),
    Fatal(Error),
}

impl From<Malformed> for Fault {
    fn from(malformed: Malformed) -> Self {
        Self::Malformed(malformed)
    }
}

pub(super) struct Owner {
    store: Store,
    step: Step,
    workers: usize,
    has_own_core: bool,
    /// In rank order.
    members: Vec<Member>,
    left: Vec<usize>,
    /// The last round in which one worker waited for another, and since when.
    stall: Option<(u64, Instant)>,
    slots: Vec<u32>,
    /// Of the member that is being served.
    held: Held,
}

impl Owner {
    pub(super) fn new(store: Store, workers: usize, has_own_core: bool) -> Self {
        Self {
            store,
            step: Step::new(workers),
            workers,
            has_own_core,
            members: Vec::new(),
            left: Vec::new(),
            stall: None,
            slots: Vec::new(),
            held: Held::default(),
        }
    }

    /// Serves until every worker has left. On failure, all are told why.
    pub(super) fn run(
        mut self,
        arrivals: Receiver<Result<Member, Error>>,
        mut waiter: Waiter,
    ) -> Result<(), Error> {
        self.serve(&arrivals, &mut waiter).inspect_err(|error| {
            let members = self.members.into_iter().chain(arrivals.try_iter().flatten());
            members.for_each(|member| member.mailbox.connection.abort(&error.to_string()));
        })
    }

    fn serve(
        &mut self,
        arrivals: &Receiver<Result<Member, Error>>,
        waiter: &mut Waiter,
    ) -> Result<(), Error> {
        while self.left.len() < self.workers {
            for member in arrivals.try_iter() {
                self.members.push(member?);
                self.members.sort_by_key(|member| member.rank);
            }
            if !self.serve_members()? {
                self.check_deadline()?;
                waiter.wait(&mut self.members, DEADLINE_CHECK_INTERVAL);
            }
        }
        self.store.warn_of_unused_devices();
        Ok(())
    }

    fn check_deadline(&mut self) -> Result<(), Error> {
        let (round, turn) = (self.step.round(), self.step.turn());
        let awaits_turn = |member: &mut Member| member.mailbox.has_piece() && !member.owes_reply;
        if turn == 0 && !self.members.iter_mut().any(awaits_turn) {
            return Ok(());
        }
        if let Some(&rank) = self.left.first() {
            return Err(Error::WorkerLeft { rank });
        }
        let (_, since) = *self
            .stall
            .insert(self.stall.filter(|stall| stall.0 == round).unwrap_or((round, Instant::now())));
        let waited = self.members.iter().map(|member| member.step_timeout).min().unwrap_or_default();
        if since.elapsed() < waited {
            return Ok(());
        }
        Err(Error::Timeout {
            whom: format!("worker {turn} to push step {}", self.step.published.step + 1),
            waited,
        })
    }

    /// Does what can be done without waiting. Returns whether that was anything.
    fn serve_members(&mut self) -> Result<bool, Error> {
        let mut worked = false;
        let mut position = 0;
        while let Some(member) = self.members.get_mut(position) {
            match member.mailbox.connection.poll() {
                Ok(_) => {}
                Err(TransportError::Closed { .. }) => {
                    self.left.push(self.members.remove(position).rank);
                    worked = true;
                    continue;
                }
                Err(cause) => return Err(member.failed(cause)),
            }
            member.mailbox.idle.extend(std::iter::from_fn(|| member.mailbox.connection.take_completed()));
            while let Some(message) = member.mailbox.connection.take_message() {
                let call = call::decode(&message).map_err(|cause| member.broke_protocol(cause))?;
                self.store
                    .answer(call, &mut member.mailbox.connection)
                    .map_err(|cause| member.failed(cause))?;
            }
            worked |= self.serve_pieces(position).map_err(|fault| match fault {
                Fault::Malformed(Malformed(cause)) => self.members[position].broke_protocol(cause),
                Fault::Fatal(error) => error,
            })?;
            position += 1;
        }
        Ok(worked)
    }

    /// Serves a member's oldest piece. If its reply waits for a GPU, all that have arrived share that wait.
    fn serve_pieces(&mut self, position: usize) -> Result<bool, Fault> {
        let member = &mut self.members[position];
        member.uses_outboxes =
            !member.outboxes.is_empty() && member.mailbox.connection.transport() == Transport::Rdma;
        let worked = self.serve_piece(position)?;
        if self.held.is_waiting() {
            while self.serve_piece(position)? {}
            let member = &mut self.members[position];
            let outboxes = if member.uses_outboxes { &member.outboxes[..] } else { &[] };
            for (batch, len) in self.held.release(&mut self.store.tables, outboxes).map_err(Fault::Fatal)? {
                member.mailbox.send(batch, len).map_err(|cause| Fault::Fatal(member.failed(cause)))?;
            }
        }
        Ok(worked)
    }

    /// Takes a member's oldest piece as far as it can go now.
    fn serve_piece(&mut self, position: usize) -> Result<bool, Fault> {
        let member = &mut self.members[position];
        if !member.mailbox.has_piece() {
            return Ok(false);
        }
        let flags = Request::parse(member.mailbox.piece(), member.mailbox.finished)?.header.flags;
        let is_new = !member.owes_reply;
        if is_new {
            if flags & PUSHES != 0 && member.rank != self.step.turn() {
                return Ok(false);
            }
            self.take_in(position)?;
        }
        let member = &self.members[position];
        if member.pushed_round == Some(self.step.round()) || member.mailbox.idle.is_empty() {
            return Ok(is_new);
        }
        self.reply(position).map(|()| true)
    }

    fn take_in(&mut self, position: usize) -> Result<(), Fault> {
        let (member, store) = (&mut self.members[position], &mut self.store);
        let mut request = Request::parse(member.mailbox.piece(), member.mailbox.finished)?;
        let (pushes, ends_push) = (request.header.flags & PUSHES != 0, request.header.flags & ENDS_PUSH != 0);
        if pushes {
            self.step.count(&request.header);
        }
        while let Some(section) = request.next_section(&store.tables)? {
            let table = &mut store.tables[section.table];
            match section.verb {
                Verb::Push if pushes => self.step.add(section.table, table, section.ids, section.values),
                Verb::Push => return Err(Malformed("gradients came outside a push").into()),
                Verb::Assign => table.assign(section.ids, section.values),
                Verb::Pull => break,
            }
            .map_err(Fault::Fatal)?;
            store.list_keys(section.table);
        }
        member.owes_reply = true;
        if pushes && ends_push {
            member.pushed_round = Some(self.step.round());
            self.step.pass_turn(&mut store.tables).map_err(Fault::Fatal)?;
            if self.step.turn() == 0 {
                (0..store.tables.len()).for_each(|table| store.list_keys(table));
            }
        }
        Ok(())
    }

    fn reply(&mut self, position: usize) -> Result<(), Fault> {
        let (member, store) = (&mut self.members[position], &mut self.store);
        let mailbox = &mut member.mailbox;
        let Some(mut batch) = mailbox.idle.pop() else { return Ok(()) };
        let slabs_mapped = Request::parse(mailbox.piece(), mailbox.finished)?.header.slabs_mapped;
        let locates = (slabs_mapped > 0 && slabs_mapped == store.keys.len() as u64).into();
        let header = ReplyHeader { sequence: mailbox.finished, locates, ..self.step.published };
        let keys = &store.keys[member.keys_told..store.keys.len().min(member.keys_told + KEYS_MAX)];
        member.keys_told += keys.len();
        let mut reply = Reply::begin(&mut batch, mailbox, self.held.len(), self.has_own_core, header, keys);
        let mut request = Request::parse(mailbox.piece(), mailbox.finished)?;
        while let Some(section) = request.next_section(&store.tables)? {
            match &mut store.tables[section.table] {
                _ if section.verb != Verb::Pull => {}
                Placed::Cpu(table) => reply.add_rows(table, section.ids, &mut self.slots)?,
                Placed::Gpu(table) => {
                    let rows = reply.add_room(section.ids.len(), table.declaration.spec.dim)?;
                    let start = match Outbox::beside(table, &member.outboxes).filter(|_| member.uses_outboxes)
                    {
                        Some(outbox) => reply.send_from(&outbox.region, rows)?,
                        None => rows.start,
                    };
                    table.ask(section.ids, self.held.len(), start).map_err(Fault::Fatal)?;
                    self.held.wait_for(section.table);
                }
            }
        }
        let len = reply.end()?;
        mailbox.finish_piece();
        member.owes_reply = false;
        if self.held.is_waiting() {
            self.held.push(batch, len);
            return Ok(());
        }
        member.mailbox.send(batch, len).map_err(|cause| Fault::Fatal(member.failed(cause)))
    }
}
