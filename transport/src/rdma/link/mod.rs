//! A link over one queue pair per rail.
//!
//! The first lane carries notices, credits and small operations; large operations are striped over all.
//! Queue pairs are unordered among themselves, so a notice is held back until the other lanes have
//! completed everything posted before it.

mod chain;
mod lane;
mod staging;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::os::fd::AsRawFd;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

pub(super) use self::lane::{Lane, Ticket};
use self::staging::Cursor;
use super::verbs::Shape;
use crate::Transport;
use crate::link::{Link, LinkError, NOTICE_WINDOW, Traffic, Watch};
use crate::memory::RAILS_MAX;

/// Receives are posted again in groups of this many.
const RECEIVE_GROUP: u32 = 32;

/// 14 list entries, or 220 inline bytes, just fill a 256-byte send slot of mlx5. The peer can have a
/// window of notices unseen by us, and one message of credit for each of ours.
pub(super) const SHAPE: Shape = Shape {
    send_slots: 512,
    receive_slots: 2 * NOTICE_WINDOW as u32 + RECEIVE_GROUP,
    list_entries: 14,
    inline_bytes: 220,
};

/// Immediate data: the notice in the low 16 bits, then the low bits of `taken`, then this flag.
const HAS_NOTICE: u32 = 1 << 31;
const CREDIT_BITS: u32 = 15;
const _: () = assert!(2 * NOTICE_WINDOW < 1 << CREDIT_BITS);

pub(super) struct RdmaLink {
    lanes: Vec<Lane>,
    /// How many of the lanes take stripes.
    striped: usize,
    /// One for each pending batch whose operations have all been staged, oldest first.
    flights: VecDeque<Flight>,
    notices_held: usize,
    /// How far the next batch has been staged.
    cursor: Cursor,
    /// The last `taken` that the peer was sent.
    taken_told: u64,
}

struct Flight {
    /// The batch is done when each lane has completed this many requests.
    marks: [u64; RAILS_MAX],
    held_notice: Option<u16>,
}

impl RdmaLink {
    pub(super) fn new(lanes: Vec<Lane>, striped: usize) -> Self {
        Self {
            lanes,
            striped,
            flights: VecDeque::new(),
            notices_held: 0,
            cursor: Cursor::default(),
            taken_told: 0,
        }
    }

    fn stage_batches(&mut self, traffic: &Traffic) -> Result<(), LinkError> {
        while let Some(batch) = traffic.pending.get(self.flights.len())
            && traffic.has_credit(batch)
            && self.cursor.stage(batch, &traffic.remotes, &mut self.lanes[..self.striped])?
            && (batch.notice().is_none() || self.flush_stripes()?)
        {
            self.cursor = Cursor::default();
            let mut flight = Flight { marks: [0; RAILS_MAX], held_notice: batch.notice() };
            flight.marks.iter_mut().zip(&self.lanes).for_each(|(mark, lane)| *mark = lane.issued());
            self.flights.push_back(flight);
            if batch.notice().is_some() {
                self.notices_held += 1;
                if self.notices_held == 1 {
                    self.release_notice(self.flights.len() - 1, traffic)?;
                }
            }
        }
        Ok(())
    }

    #[inline]
    fn flush_stripes(&mut self) -> Result<bool, LinkError> {
        self.lanes[1..].iter_mut().try_fold(true, |all, lane| Ok(lane.flush_stripes()? && all))
    }

    /// Stages a flight's notice, if it has one. Returns false if it must be held for longer.
    #[inline]
    fn release_notice(&mut self, index: usize, traffic: &Traffic) -> Result<bool, LinkError> {
        let flight = &mut self.flights[index];
        let Some(notice) = flight.held_notice else { return Ok(true) };
        let immediate = HAS_NOTICE | credit_bits(traffic) | u32::from(notice);
        if !have_reached(&self.lanes[1..], &flight.marks[1..])
            || !self.lanes[0].stage_immediate(immediate, true)?
        {
            return Ok(false);
        }
        (flight.marks[0], flight.held_notice) = (self.lanes[0].issued(), None);
        self.notices_held -= 1;
        self.taken_told = traffic.taken;
        Ok(true)
    }

    /// Credits ride on notices. They go alone only when half a window is due, or the peer has run out.
    #[inline]
    fn owes_credit(&self, traffic: &Traffic) -> bool {
        let due = traffic.taken - self.taken_told;
        due >= NOTICE_WINDOW / 2 || (due > 0 && traffic.received - self.taken_told >= NOTICE_WINDOW)
    }

    #[inline]
    fn complete_batches(&mut self, traffic: &mut Traffic) {
        while let Some(flight) = self.flights.front()
            && flight.held_notice.is_none()
            && have_reached(&self.lanes, &flight.marks)
        {
            self.flights.pop_front();
            traffic.complete_oldest();
        }
    }
}

impl Link for RdmaLink {
    fn transport(&self) -> Transport {
        Transport::Rdma
    }

    fn rails(&self) -> usize {
        self.lanes.len()
    }

    fn submit(&mut self, traffic: &mut Traffic) -> Result<(), LinkError> {
        let mut index = 0;
        while self.notices_held > 0 && self.release_notice(index, traffic)? {
            index += 1;
        }
        self.stage_batches(traffic)?;
        if self.owes_credit(traffic) && self.lanes[0].stage_immediate(credit_bits(traffic), false)? {
            self.taken_told = traffic.taken;
        }
        self.lanes.iter_mut().try_for_each(Lane::ring)?;
        // An empty batch has no completion to wait for.
        self.complete_batches(traffic);
        Ok(())
    }

    fn progress(&mut self, traffic: &mut Traffic) -> Result<(), LinkError> {
        for (index, lane) in self.lanes.iter_mut().enumerate() {
            if index == 0 || lane.is_busy() {
                lane.collect(|immediate| hear(immediate, traffic))?;
            }
            lane.check_health()?;
        }
        self.complete_batches(traffic);
        if self.flights.len() < traffic.pending.len() || self.notices_held > 0 || self.owes_credit(traffic) {
            self.submit(traffic)?;
        }
        Ok(())
    }

    fn arm(&mut self, watches: &mut Vec<Watch>) -> Result<(), LinkError> {
        // The `progress` that follows may start work on a lane that is idle now.
        for lane in &mut self.lanes[..self.striped] {
            watches.push(Watch { fd: lane.arm()?.as_raw_fd(), writable: false });
        }
        Ok(())
    }

    fn quiesce(mut self: Box<Self>, traffic: &mut Traffic) {
        for lane in &mut self.lanes {
            lane.stop(|immediate| hear(immediate, traffic));
        }
        self.complete_batches(traffic);
    }
}

#[inline]
fn have_reached(lanes: &[Lane], marks: &[u64]) -> bool {
    lanes.iter().zip(marks).all(|(lane, &mark)| lane.completed() >= mark)
}

#[inline]
fn credit_bits(traffic: &Traffic) -> u32 {
    (traffic.taken as u32 % (1 << CREDIT_BITS)) << 16
}

#[inline]
fn hear(immediate: u32, traffic: &mut Traffic) -> Result<(), LinkError> {
    traffic.credit((immediate >> 16).into(), CREDIT_BITS);
    if immediate & HAS_NOTICE == 0 { Ok(()) } else { traffic.deliver(immediate as u16) }
}

/// Good to a few milliseconds, and cheap enough to read on every empty poll.
#[inline]
fn coarse_now() -> Duration {
    let now = clock_gettime(ClockId::MonotonicCoarse);
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}
