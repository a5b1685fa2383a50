//! Marks in a stream's work.

use std::ptr::null_mut;

use cudarc::driver::sys::{CUevent, CUevent_flags};

use super::device::Handle;
use super::driver::call;
use super::{Device, Result};

/// Stands for the work that a stream had when it last recorded this event; before that, for none.
#[derive(Debug)]
pub struct Event {
    device: Device,
    pub(super) raw: Handle<CUevent>,
}

impl Event {
    /// Makes an event for the streams of `device`.
    pub fn new(device: &Device) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: the driver writes one handle, which `Drop` destroys.
        unsafe { call!(device, cuEventCreate(&mut raw, CUevent_flags::CU_EVENT_DISABLE_TIMING as u32)) }?;
        Ok(Self { device: device.clone(), raw: Handle(raw) })
    }

    /// Waits for the event's work.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is alive.
        self.device.poll("cuEventQuery", |calls| unsafe { (calls.cuEventQuery)(self.raw.0) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours. The driver keeps it until its work is done.
        let _ = unsafe { call!(self.device, cuEventDestroy_v2(self.raw.0)) };
    }
}
