//! `--shard-device`: where a shard keeps its tables.

use farpull_kernels::cuda::DeviceInfo;
use farpull_ps::{ShardConfig, ShardDevice};
use serde::{Deserialize, Serialize};

/// One value of the flag.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Choice {
    /// `None` is every table that has no choice of its own.
    pub table: Option<String>,
    /// `None` is plain `cuda`: the shards of one command take the GPUs in turn.
    device: Option<ShardDevice>,
}

impl Choice {
    pub fn parse(text: &str) -> Result<Self, farpull_ps::Error> {
        let (table, device) =
            text.rsplit_once('=').map_or((None, text), |(table, device)| (Some(table), device));
        let device = (device != "cuda").then(|| device.parse()).transpose()?;
        Ok(Self { table: table.map(String::from), device })
    }

    pub fn apply(&self, shard: usize, config: &mut ShardConfig) {
        // With no driver or no GPU, the shard's own check says so.
        let in_turn = || ShardDevice::Cuda(shard % DeviceInfo::count().unwrap_or(1).max(1));
        let device = self.device.unwrap_or_else(in_turn);
        match &self.table {
            Some(table) => drop(config.table_devices.insert(table.clone(), device)),
            None => config.device = device,
        }
    }
}
