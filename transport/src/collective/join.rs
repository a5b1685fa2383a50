//! Forming a group. The ranks learn each other's hosts over a binomial tree, then connect the neighbours
//! that the topology needs. The higher rank of a pair dials.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::call::Failure;
use super::pipe::Pipe;
use super::topology::{Topology, binomial};
use crate::{Connection, Endpoint, Error, Listener, RemoteKey};

/// Covers the messages below, the layout of an inbox and the algorithms.
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
enum Message {
    Hello {
        version: u32,
        rank: usize,
        size: usize,
    },
    /// Upwards, those of a subtree; downwards, all. Both in rank order.
    Hosts(Vec<u64>),
    Inbox(RemoteKey),
    Failed(Failure),
}

pub(super) struct Joining<'a> {
    pub(super) endpoint: &'a Endpoint,
    pub(super) listener: &'a Listener,
    pub(super) rank: usize,
    pub(super) addresses: Vec<String>,
    pub(super) timeout: Duration,
}

/// By the rank at their other end.
pub(super) type Connections = BTreeMap<usize, Connection>;

/// Passes a failure on to whoever is connected.
pub(super) fn abandon(connections: Connections, failure: &Failure) {
    for (rank, mut connection) in connections {
        _ = send(rank, &mut connection, &Message::Failed(failure.clone()));
    }
}

impl Joining<'_> {
    /// Leaves in `connections` those that only served the joining.
    pub(super) fn run(
        &self,
        host: u64,
        connections: &mut Connections,
    ) -> Result<(Topology, Vec<Pipe>), Failure> {
        let topology = Topology::new(self.rank, &self.learn_hosts(host, connections)?);
        let neighbours = topology.neighbours();
        self.connect(
            neighbours.iter().copied().filter(|rank| !connections.contains_key(rank)).collect(),
            connections,
        )?;
        let own = |error| Failure::of_rank(self.rank, error);
        let mut parts = Vec::new();
        for (&rank, connection) in connections.iter_mut().filter(|(rank, _)| neighbours.contains(rank)) {
            let (inbox, batches) =
                (Pipe::inbox(self.endpoint).map_err(own)?, Pipe::batches(self.endpoint).map_err(own)?);
            send(rank, connection, &Message::Inbox(inbox.key()))?;
            let Message::Inbox(key) = receive(rank, connection, self.relay_timeout())? else {
                return Err(out_of_turn(rank));
            };
            parts.push((rank, inbox, key, batches));
        }
        let pipes = parts.into_iter().filter_map(|(rank, inbox, key, batches)| {
            Some(Pipe::new(rank, connections.remove(&rank)?, inbox, &key, batches))
        });
        Ok((topology, pipes.collect()))
    }

    fn learn_hosts(&self, host: u64, connections: &mut Connections) -> Result<Vec<u64>, Failure> {
        let (parent, children) = binomial(self.rank, self.addresses.len());
        self.connect(parent.into_iter().chain(children).collect(), connections)?;
        let hosts_from = |rank, connection: &mut _| match receive(rank, connection, self.relay_timeout())? {
            Message::Hosts(hosts) => Ok(hosts),
            _ => Err(out_of_turn(rank)),
        };
        let mut hosts = vec![host];
        for (&child, connection) in connections.range_mut(self.rank..) {
            hosts.extend(hosts_from(child, connection)?);
        }
        if let Some((&parent, connection)) = connections.range_mut(..self.rank).next() {
            send(parent, connection, &Message::Hosts(hosts))?;
            hosts = hosts_from(parent, connection)?;
        }
        if hosts.len() != self.addresses.len() {
            return Err(out_of_turn(parent.unwrap_or(self.rank)));
        }
        for (&child, connection) in connections.range_mut(self.rank..) {
            send(child, connection, &Message::Hosts(hosts.clone()))?;
        }
        Ok(hosts)
    }

    /// A rank that has greeted us may be waiting for another, and gets time to name it.
    fn relay_timeout(&self) -> Duration {
        self.timeout.saturating_mul(3).saturating_add(self.endpoint.config().connect_timeout)
    }

    /// Dials and accepts at the same time, so that one absent rank does not make us look absent too.
    fn connect(&self, ranks: BTreeSet<usize>, connections: &mut Connections) -> Result<(), Failure> {
        let mut dialed = Connections::new();
        let outcome = std::thread::scope(|scope| {
            let dial = || ranks.range(..self.rank).try_for_each(|&rank| self.dial(rank, &mut dialed));
            let dialer = std::thread::Builder::new().spawn_scoped(scope, dial);
            let dialer = dialer
                .map_err(|error| Failure::of_rank(self.rank, Error::system("start a thread", error)))?;
            let accepted = self.accept(ranks.range(self.rank..).copied().collect(), connections);
            dialer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(accepted)
        });
        connections.append(&mut dialed);
        outcome
    }

    fn dial(&self, rank: usize, connections: &mut Connections) -> Result<(), Failure> {
        let address = &self.addresses[rank];
        let mut connection = self.endpoint.connect(address).map_err(|error| Failure::of_rank(rank, error))?;
        send(rank, &mut connection, &self.hello())?;
        let found = self.check_hello(rank, receive(rank, &mut connection, self.timeout)?)?;
        connections.insert(rank, connection);
        if found != rank {
            let cause =
                format!("rank {found} answers at {address}; give every rank the same list of addresses");
            return Err(Failure::of_rank(rank, cause));
        }
        Ok(())
    }

    fn accept(&self, mut missing: BTreeSet<usize>, connections: &mut Connections) -> Result<(), Failure> {
        let began = Instant::now();
        let left = || self.timeout.saturating_sub(began.elapsed());
        while let Some(&awaited) = missing.first() {
            let absent = |_| {
                let (address, timeout) = (&self.addresses[awaited], self.timeout);
                Failure::of_rank(
                    awaited,
                    format!("it did not join in {timeout:?}; check that it runs at {address}"),
                )
            };
            let mut connection = self.listener.accept(left()).map_err(absent)?;
            // Greeting first lets a rank that does not belong here see that for itself.
            send(awaited, &mut connection, &self.hello())?;
            let rank = self.check_hello(awaited, receive(awaited, &mut connection, self.timeout)?)?;
            if !missing.remove(&rank) {
                let cause = format!(
                    "rank {} did not expect its call; give every process its own rank and the same addresses",
                    self.rank
                );
                let failure = Failure::of_rank(rank, cause);
                abandon([(rank, connection)].into(), &failure);
                return Err(failure);
            }
            connections.insert(rank, connection);
        }
        Ok(())
    }

    fn hello(&self) -> Message {
        Message::Hello { version: VERSION, rank: self.rank, size: self.addresses.len() }
    }

    /// Returns the rank that the peer claims.
    fn check_hello(&self, expected: usize, hello: Message) -> Result<usize, Failure> {
        let Message::Hello { version, rank, size } = hello else { return Err(out_of_turn(expected)) };
        if version != VERSION {
            return Err(Failure::of_rank(
                rank,
                "it runs another farpull release; run the same one everywhere",
            ));
        }
        if size != self.addresses.len() {
            let (ours, our_size) = (self.rank, self.addresses.len());
            let calls =
                format!("rank {rank} joined a group of {size} where rank {ours} joined one of {our_size}");
            return Err(Failure::Disagreement(calls));
        }
        Ok(rank)
    }
}

fn send(rank: usize, connection: &mut Connection, message: &Message) -> Result<(), Failure> {
    let bytes = postcard::to_stdvec(message).map_err(|error| Failure::of_rank(rank, error))?;
    connection.send_message(&bytes).map_err(|error| Failure::of_rank(rank, error))
}

fn receive(rank: usize, connection: &mut Connection, timeout: Duration) -> Result<Message, Failure> {
    let bytes = connection.wait_message(timeout).map_err(|error| match error {
        Error::Timeout { .. } => {
            Failure::of_rank(rank, format!("it did not join in {timeout:?}; see its log"))
        }
        error => Failure::of_rank(rank, error),
    })?;
    match postcard::from_bytes(&bytes).map_err(|_| out_of_turn(rank))? {
        Message::Failed(failure) => Err(failure),
        message => Ok(message),
    }
}

fn out_of_turn(rank: usize) -> Failure {
    Failure::of_rank(
        rank,
        "it sent a message that is no part of joining; give the group a listener of its own",
    )
}
