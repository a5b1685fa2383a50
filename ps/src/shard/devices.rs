//! Where a shard keeps each table.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use farpull_kernels::cuda::{self, Device, DeviceInfo};
use farpull_transport::{Endpoint, Transport};

use super::ShardConfig;
use super::gpu::{self, Outbox};
use crate::Error;

/// Where a table's index, rows and optimizer state lie, and what works on them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum ShardDevice {
    /// Host memory, and the shard's threads.
    #[default]
    Cpu,
    /// A GPU, by its place among those that `CUDA_VISIBLE_DEVICES` leaves.
    Cuda(usize),
}

impl fmt::Display for ShardDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
        }
    }
}

impl FromStr for ShardDevice {
    type Err = Error;

    /// Reads `cpu`, `cuda:N`, or `cuda` for the first GPU.
    fn from_str(text: &str) -> Result<Self, Error> {
        match (text, text.strip_prefix("cuda:").map(str::parse)) {
            ("cpu", _) => Ok(Self::Cpu),
            ("cuda", _) => Ok(Self::Cuda(0)),
            (_, Some(Ok(index))) => Ok(Self::Cuda(index)),
            _ => Err(Error::Invalid(format!("{text:?} is no device; use cpu, cuda or cuda:N"))),
        }
    }
}

/// The GPUs that a shard's settings name, open. Its threads share each one's limit on memory.
pub(super) struct Devices {
    default: ShardDevice,
    by_table: BTreeMap<String, ShardDevice>,
    gpus: BTreeMap<usize, Device>,
}

impl Devices {
    pub(super) fn check(config: &ShardConfig) -> Result<(), Error> {
        on_each_gpu(config, DeviceInfo::of).map(drop)
    }

    pub(super) fn open(config: &ShardConfig) -> Result<Self, Error> {
        let gpus = on_each_gpu(config, |index| Device::open(index, config.gpu_memory_fraction))?;
        Ok(Self { default: config.device, by_table: config.table_devices.clone(), gpus })
    }

    /// `None` is the CPU.
    pub(super) fn gpu_for(&self, table: &str) -> Option<&Device> {
        match self.by_table.get(table).unwrap_or(&self.default) {
            ShardDevice::Cpu => None,
            ShardDevice::Cuda(index) => Some(&self.gpus[index]),
        }
    }

    /// The outboxes for a worker that has joined. `told` has the lines of the log so far: each is said once.
    pub(super) fn outboxes(
        &self,
        endpoint: &Endpoint,
        transport: Transport,
        told: &mut BTreeSet<String>,
    ) -> Vec<Outbox> {
        let open = |(index, device)| {
            let outbox = (transport == Transport::Rdma).then(|| Outbox::new(device, endpoint));
            let line = match &outbox {
                Some(Ok(outbox)) => {
                    format!("rows leave cuda:{index} by GPUDirect, with {}", outbox.region.path())
                }
                Some(Err(cause)) => format!("rows leave cuda:{index} through pinned host memory: {cause}"),
                None => {
                    format!("rows leave cuda:{index} through pinned host memory for workers on {transport}")
                }
            };
            match (told.insert(line.clone()), &outbox) {
                (true, Some(Err(_))) => tracing::warn!("{line}"),
                (true, _) => tracing::info!("{line}"),
                (false, _) => {}
            }
            outbox?.ok()
        };
        self.gpus.iter().filter_map(open).collect()
    }

    /// The tables that have a device of their own.
    pub(super) fn named_tables(&self) -> impl Iterator<Item = &str> {
        self.by_table.keys().map(String::as_str)
    }
}

fn on_each_gpu<T>(
    config: &ShardConfig,
    work: impl Fn(usize) -> cuda::Result<T>,
) -> Result<BTreeMap<usize, T>, Error> {
    let devices = config.table_devices.values().chain([&config.device]);
    let indices =
        devices.filter_map(|&device| if let ShardDevice::Cuda(index) = device { Some(index) } else { None });
    let refused =
        |index, error| Error::Invalid(format!("a shard cannot use cuda:{index}: {}", gpu::explain(&error)));
    let outcome = |index| Ok((index, work(index).map_err(|error| refused(index, error))?));
    indices.collect::<BTreeSet<_>>().into_iter().map(outcome).collect()
}
