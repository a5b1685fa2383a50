//! GPU memory, as the double of the CUDA driver lays it out: closed to the host, and in a memfd of a known name
//! once it is ready for a NIC. Its dma-buf is a file that holds the range's address and length.

use std::ffi::c_int;
use std::fs::File;
use std::os::unix::fs::FileExt;

use super::world::{Id, World};
use crate::GpuDirect;

/// What becomes of one way of registering GPU memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// The registration fails.
    Refused,
    /// It succeeds and transfers complete, but no byte leaves the GPU.
    Broken,
    /// It works.
    Works,
}

/// How a machine's NICs reach its GPUs.
#[derive(Clone, Copy, Debug)]
pub struct GpuSpec {
    /// With `ibv_reg_dmabuf_mr`.
    pub dma_buf: Reach,
    /// With `ibv_reg_mr`.
    pub peermem: Reach,
}

fn is_on_gpu(address: u64) -> bool {
    let maps = std::fs::read_to_string("/proc/self/maps").expect("the process's mappings");
    let ranges = maps.lines().filter(|line| line.contains("memfd:gpu-memory"));
    let mut ranges = ranges.filter_map(|line| line.split(' ').next()?.split_once('-'));
    let number = |hex| u64::from_str_radix(hex, 16).expect("an address");
    ranges.any(|(start, end)| (number(start)..number(end)).contains(&address))
}

/// Reads as a device would, whatever the host may do with the pages.
pub(super) fn read(address: u64, into: &mut [u8]) {
    File::open("/proc/self/mem").and_then(|memory| memory.read_exact_at(into, address)).expect("GPU memory");
}

impl World {
    /// Registers host or GPU memory by its address.
    pub(super) fn register_address(
        &mut self,
        context: Id,
        start: u64,
        length: u64,
        access: u32,
    ) -> Result<Id, c_int> {
        match self.machine_of(context).spec.gpu {
            Some(gpu) if is_on_gpu(start) => {
                self.register_gpu(context, (start, length), access, (GpuDirect::PeerMem, gpu.peermem))
            }
            _ => self.register(context, start, length, access),
        }
    }

    pub(super) fn register_dma_buf(
        &mut self,
        context: Id,
        fd: c_int,
        range: (u64, u64),
        access: u32,
    ) -> Result<Id, c_int> {
        let exported = std::fs::read(format!("/proc/self/fd/{fd}")).unwrap_or_default();
        if exported != [range.0.to_le_bytes(), range.1.to_le_bytes()].concat() {
            return Err(self.violation("a dma-buf is registered as another range than was exported"));
        }
        let reach = self.machine_of(context).spec.gpu.map_or(Reach::Refused, |gpu| gpu.dma_buf);
        self.register_gpu(context, range, access, (GpuDirect::DmaBuf, reach))
    }

    fn register_gpu(
        &mut self,
        context: Id,
        range: (u64, u64),
        access: u32,
        way: (GpuDirect, Reach),
    ) -> Result<Id, c_int> {
        if way.1 == Reach::Refused {
            return Err(if way.0 == GpuDirect::DmaBuf { libc::EOPNOTSUPP } else { libc::EFAULT });
        }
        let id = self.register(context, range.0, range.1, access)?;
        self.gpu_regions.insert(id, way);
        Ok(id)
    }
}
