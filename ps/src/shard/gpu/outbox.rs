//! GPU memory from which the NIC sends rows to one worker.
//!
//! An outbox is laid out like that worker's inbox. The worker asks for the reply that reuses a slot only once it
//! has the one before, so the NIC has finished with bytes before they are written again.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use farpull_kernels::cuda::{self, Device, Exported, Stream};
use farpull_transport::{DeviceMemory, DeviceRegion, Endpoint};

use super::explain;
use crate::wire::{PIECE_BYTES, PIECES_IN_FLIGHT};

pub(in crate::shard) struct Outbox {
    pub(in crate::shard) region: DeviceRegion,
    gpu: usize,
    memory: Arc<Memory>,
}

struct Memory {
    pages: Exported,
    /// For the transport's own rare copies.
    stream: Stream,
}

impl Outbox {
    /// Fails with the reason why rows must go through the host's memory.
    pub(in crate::shard) fn new(device: &Device, endpoint: &Endpoint) -> Result<Self, String> {
        let allocate = || -> cuda::Result<_> {
            Ok(Memory {
                pages: Exported::new(device, PIECES_IN_FLIGHT * PIECE_BYTES)?,
                stream: Stream::new(device)?,
            })
        };
        let memory = Arc::new(allocate().map_err(|error| explain(&error))?);
        let region = endpoint.device_region(memory.clone()).map_err(|error| error.to_string())?;
        Ok(Self { region, gpu: device.info().index, memory })
    }

    /// The one of `outboxes` that is on a table's GPU.
    pub(in crate::shard) fn beside<'a>(table: &super::GpuTable, outboxes: &'a [Self]) -> Option<&'a Self> {
        outboxes.iter().find(|outbox| outbox.gpu == table.gpu)
    }

    pub(super) fn pages(&self) -> &Exported {
        &self.memory.pages
    }
}

// SAFETY: an `Exported` is whole pages on a GPU, and frees them only when it is dropped.
unsafe impl DeviceMemory for Memory {
    fn address(&self) -> u64 {
        self.pages.address()
    }

    fn bytes(&self) -> usize {
        self.pages.bytes()
    }

    fn dma_buf(&self) -> Result<OwnedFd, String> {
        self.pages
            .dma_buf()
            .map_err(|error| explain(&error))?
            .ok_or_else(|| "the GPU's driver exports none".into())
    }

    fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), String> {
        self.stream.read(self.pages.span(offset..offset + into.len()), into).map_err(|error| explain(&error))
    }

    fn write(&self, offset: usize, from: &[u8]) -> Result<(), String> {
        self.stream.write(from, self.pages.span(offset..offset + from.len())).map_err(|error| explain(&error))
    }
}
