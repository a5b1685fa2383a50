//! `farpull shard`: one shard by itself.

use clap::builder::RangedU64ValueParser;
use farpull_ps::{Shard, ShardConfig};
use serde::{Deserialize, Serialize};

use crate::console;
use crate::failure::Failure;
use crate::network::{self, NetworkArgs, Peers};
use crate::secret::SecretArgs;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Where to listen; port 0 takes any free one. The address really bound goes to standard output
    #[arg(long, default_value = "127.0.0.1:0", value_name = "HOST:PORT")]
    listen: String,
    #[command(flatten)]
    shard: ShardArgs,
    #[command(flatten)]
    network: NetworkArgs,
    #[command(flatten)]
    secret: SecretArgs,
}

/// The flags of a shard, whichever command starts it.
#[derive(Debug, Clone, clap::Args, Serialize, Deserialize)]
pub struct ShardArgs {
    /// Threads in a shard, each with its own share of the rows
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = count(256))]
    pub shard_threads: usize,
    /// The most that a shard's tables may take, such as 512MiB or 20GB [default: the memory that is free]
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| parse_size::parse_size(text))]
    memory_limit: Option<u64>,
}

impl ShardArgs {
    pub fn config(&self) -> ShardConfig {
        let mut config = ShardConfig::default();
        (config.threads, config.memory_limit) = (self.shard_threads, self.memory_limit);
        config
    }
}

/// Parses a number from 1 to `max`.
pub fn count(max: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=max)
}

pub fn run(args: &Args) -> Result<(), Failure> {
    let all_local = network::is_loopback(&args.listen)?;
    let peers = Peers { all_local, local_threads: args.shard.shard_threads };
    let endpoint = args.network.endpoint(args.secret.secret(all_local)?, peers)?;
    let shard = Shard::bind(&endpoint, &args.listen, args.shard.config())?;
    console::output(&format!("{}\n", shard.address()))?;
    Ok(shard.serve()?)
}
