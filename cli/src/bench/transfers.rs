//! READ and WRITE, one at a time or from a full queue.

use std::time::Duration;

use farpull_transport::{Batch, Connection, Error, Inbox, RemoteKey};

use super::payload::{self, Message};
use super::point::{Operation, Point};
use super::session::{PEER_PATIENCE, SET_UP_PATIENCE, Session};
use super::timing::Recorder;
use crate::failure::Failure;

/// The notices of a ping-pong.
const MORE: u16 = 0;
const LAST: u16 = 1;

pub fn drive(session: &mut Session, point: &Point, duration: Duration) -> Result<Recorder, Failure> {
    if point.is_ping_pong() {
        return ping(session, point, duration);
    }
    let key = session.hear(SET_UP_PATIENCE)?;
    let (mut batches, patience) = (prepare(session, point, &key)?, session.patience());
    let recorder = keep_full(&mut session.connection, &mut batches, duration, patience)?;
    if point.operation == Operation::Read {
        batches.iter().enumerate().try_for_each(|(slot, batch)| Message { point, slot }.check(batch))?;
    }
    session.tell(&())?;
    Ok(recorder)
}

pub fn serve(session: &mut Session, point: &Point) -> Result<(), Failure> {
    let len = point.bytes * point.depth;
    if point.is_ping_pong() {
        pong(session, point)
    } else if point.operation == Operation::Read {
        let mut region = session.endpoint.region(len)?;
        region.prefault(0..len);
        payload::fill(&mut region, 0);
        session.tell(&region.key())?;
        session.hear(PEER_PATIENCE)
    } else {
        let inbox = session.endpoint.inbox(len)?;
        session.tell(&inbox.key())?;
        session.hear::<()>(PEER_PATIENCE)?;
        payload::check_inbox(&inbox, len)
    }
}

/// Makes a batch for each message in flight.
fn prepare(session: &mut Session, point: &Point, key: &RemoteKey) -> Result<Vec<Batch>, Failure> {
    let remote = session.connection.open(key);
    let mut batches = session.endpoint.batches(point.depth, Message::buffer_bytes(point))?;
    for (slot, batch) in batches.iter_mut().enumerate() {
        let message = Message { point, slot };
        let (offset, pieces) = (message.offset() as u64, message.pieces().map(|(local, _)| local));
        if point.operation == Operation::Read {
            batch.read(remote, offset, pieces)?;
        } else {
            batch.write(remote, offset, pieces)?;
            message.fill(batch);
        }
    }
    Ok(batches)
}

/// Posts each batch again as soon as it completes, and gives all back in their old order.
fn keep_full(
    connection: &mut Connection,
    batches: &mut Vec<Batch>,
    duration: Duration,
    patience: Duration,
) -> Result<Recorder, Error> {
    let (mut recorder, depth) = (Recorder::new(duration), batches.len());
    for mut batch in batches.drain(..) {
        batch.set_tag(recorder.now());
        connection.post(batch)?;
    }
    let mut posted_again = 0;
    while batches.len() < depth {
        let mut batch = connection.wait_completed(patience)?;
        let now = recorder.now();
        recorder.record(batch.tag(), now);
        if recorder.is_done() {
            batches.push(batch);
        } else {
            batch.set_tag(now);
            connection.post(batch)?;
            posted_again += 1;
        }
    }
    batches.rotate_right(posted_again % depth);
    Ok(recorder)
}

/// One end of a ping-pong. The first byte of each message is a stamp, which the far end echoes.
struct Paddle<'a> {
    connection: &'a mut Connection,
    inbox: Inbox,
    /// Two take turns, so that sending need not wait for the last message's acknowledgement.
    unused: Vec<Batch>,
    patience: Duration,
}

impl<'a> Paddle<'a> {
    fn new(session: &'a mut Session, point: &Point) -> Result<Self, Failure> {
        let inbox = session.endpoint.inbox(point.bytes)?;
        session.tell(&inbox.key())?;
        let key = session.hear(SET_UP_PATIENCE)?;
        let mut unused = prepare(session, point, &key)?;
        unused.append(&mut prepare(session, point, &key)?);
        Ok(Self { patience: session.patience(), connection: &mut session.connection, inbox, unused })
    }

    #[inline]
    fn send(&mut self, stamp: u8, notice: u16) -> Result<(), Error> {
        let mut batch =
            self.unused.pop().map_or_else(|| self.connection.wait_completed(self.patience), Ok)?;
        batch.buffer_mut()[0] = stamp;
        batch.notify(notice);
        self.connection.post(batch)
    }

    #[inline]
    fn receive(&mut self) -> Result<(u8, u16), Error> {
        let (notice, mut stamp) = (self.connection.wait_notice(self.patience)?, [0]);
        self.inbox.read_at(0, &mut stamp)?;
        Ok((stamp[0], notice))
    }

    #[inline]
    fn round_trip(&mut self, stamp: u8, notice: u16) -> Result<(), Failure> {
        self.send(stamp, notice)?;
        match self.receive()? {
            (echo, _) if echo == stamp => Ok(()),
            (echo, _) => Err(payload::damaged(format!("stamp {stamp} came back as {echo}"))),
        }
    }

    fn finish(self, point: &Point) -> Result<(), Failure> {
        for _ in self.unused.len()..2 {
            self.connection.wait_completed(self.patience)?;
        }
        payload::check_inbox(&self.inbox, point.bytes)
    }
}

fn ping(session: &mut Session, point: &Point, duration: Duration) -> Result<Recorder, Failure> {
    let (mut paddle, mut stamp) = (Paddle::new(session, point)?, 0u8);
    let recorder = Recorder::repeat(duration, || {
        stamp = stamp.wrapping_add(1);
        paddle.round_trip(stamp, MORE)
    })?;
    paddle.round_trip(payload::byte_at(0), LAST)?;
    paddle.finish(point).map(|()| recorder)
}

fn pong(session: &mut Session, point: &Point) -> Result<(), Failure> {
    let mut paddle = Paddle::new(session, point)?;
    loop {
        let (stamp, notice) = paddle.receive()?;
        paddle.send(stamp, notice)?;
        if notice == LAST {
            return paddle.finish(point);
        }
    }
}
