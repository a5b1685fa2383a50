//! A completion queue with the channel on which a thread sleeps for it.

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use rdma_sys::{ibv_comp_channel, ibv_cq, ibv_wc, ibv_wc_status};
use rustix::event::{PollFd, PollFlags};

use super::{Device, Handle, check};

struct Channel {
    raw: Handle<ibv_comp_channel>,
    device: Arc<Device>,
}

pub(crate) struct CompletionQueue {
    pub(super) raw: Handle<ibv_cq>,
    channel: Channel,
    armed: bool,
}

impl CompletionQueue {
    pub(super) fn new(device: &Arc<Device>, entries: u32) -> io::Result<Self> {
        static NEXT_VECTOR: AtomicU32 = AtomicU32::new(0);
        let (calls, context) = (device.calls(), device.context.get());
        // SAFETY: the context is open.
        let raw = Handle::new(unsafe { (calls.create_comp_channel)(context) })?;
        let channel = Channel { raw, device: Arc::clone(device) };
        set_nonblocking(channel.fd())?;
        // SAFETY: the context and the channel are live.
        let raw = Handle::new(unsafe {
            // Spreads the interrupts over the cores.
            let vector =
                NEXT_VECTOR.fetch_add(1, Ordering::Relaxed) % (*context).num_comp_vectors.max(1) as u32;
            (calls.create_cq)(context, entries as i32, null_mut(), channel.raw.get(), vector as i32)
        })?;
        Ok(Self { raw, channel, armed: false })
    }

    /// Fills the start of `into`, and returns how much; `None` if the queue is broken. A failed completion
    /// has only its id, status and vendor code.
    #[inline]
    pub(crate) fn poll(&self, into: &mut [ibv_wc]) -> Option<usize> {
        // SAFETY: the queue is live, and the call writes at most `into.len()` entries.
        unsafe { rdma_sys::ibv_poll_cq(self.raw.get(), into.len() as i32, into.as_mut_ptr()) }.try_into().ok()
    }

    /// Makes the next completion turn [`Self::fd`] readable. Earlier ones do not: poll again afterwards.
    pub(crate) fn arm(&mut self) -> io::Result<()> {
        if self.armed {
            self.clear_wakeup();
        }
        if !self.armed {
            // SAFETY: the queue is live.
            check(unsafe { rdma_sys::ibv_req_notify_cq(self.raw.get(), 0) })?;
            self.armed = true;
        }
        Ok(())
    }

    /// One request gives one event. It is acknowledged at once, or destroying the queue would block.
    fn clear_wakeup(&mut self) {
        let calls = self.channel.device.calls();
        let (mut queue, mut context) = (null_mut(), null_mut());
        // SAFETY: the channel is live and does not block, and this queue is its only one.
        unsafe {
            if (calls.get_cq_event)(self.channel.raw.get(), &mut queue, &mut context) == 0 {
                (calls.ack_cq_events)(queue, 1);
                self.armed = false;
            }
        }
    }

    /// Sleeps until the queue, which must be armed, has a new completion. It may wake early.
    pub(crate) fn sleep(&self, timeout: Duration) {
        let mut channel = [PollFd::from_borrowed_fd(self.fd(), PollFlags::IN)];
        _ = rustix::event::poll(&mut channel, Some(&timeout.try_into().unwrap_or_default()));
    }

    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        self.channel.fd()
    }
}

pub(super) fn set_nonblocking(fd: BorrowedFd<'_>) -> io::Result<()> {
    Ok(rustix::fs::fcntl_setfl(fd, rustix::fs::fcntl_getfl(fd)? | rustix::fs::OFlags::NONBLOCK)?)
}

impl Channel {
    fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps the descriptor open for as long as `self` lives.
        unsafe { BorrowedFd::borrow_raw((*self.raw.get()).fd) }
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        if !self.channel.device.is_inherited() {
            // SAFETY: its queue pair owned it and is gone, and every event was acknowledged.
            unsafe { (self.channel.device.calls().destroy_cq)(self.raw.get()) };
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if !self.device.is_inherited() {
            // SAFETY: its completion queue owned it and is gone.
            unsafe { (self.device.calls().destroy_comp_channel)(self.raw.get()) };
        }
    }
}

/// What a failed completion means, with its numbers for the vendor's manual.
pub(crate) fn describe_status(completion: &ibv_wc) -> String {
    use ibv_wc_status::*;
    let meaning = match completion.status {
        IBV_WC_LOC_LEN_ERR => "a message was too long for this port",
        IBV_WC_LOC_QP_OP_ERR => "the local queue pair failed; check that the port is up",
        IBV_WC_LOC_PROT_ERR | IBV_WC_LOC_ACCESS_ERR => {
            "the device cannot reach local memory; check the IOMMU and PCIe ACS settings"
        }
        IBV_WC_WR_FLUSH_ERR => "the queue pair went to the Error state",
        IBV_WC_REM_INV_REQ_ERR => "the peer found a request invalid",
        IBV_WC_REM_ACCESS_ERR => "the peer refused the key, the range or the kind of access",
        IBV_WC_REM_OP_ERR => "the peer could not carry out a request",
        IBV_WC_RETRY_EXC_ERR => {
            "the peer does not acknowledge; check the cable, the switch and the GID index"
        }
        IBV_WC_RNR_RETRY_EXC_ERR => "the peer has no receive posted",
        _ => "a request failed",
    };
    format!("{meaning} (status {}, vendor code {:#x})", completion.status, completion.vendor_err)
}
