//! Pulls and pushes against one shard thread in another process, in turns with bare loops. Prints JSON.
//!
//! Usage: `rows [auto|direct|gathered] [shm|tcp]`

mod bare;

use std::error::Error;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use farpull_ps::{Client, ClientConfig, Optimizer, Pull, Push, Shard, ShardConfig, Share, TableSpec};
use farpull_transport::{Config, Endpoint, Secret};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use self::bare::Bare;

const ROWS: usize = 4_000_000;
const DIM: usize = 32;
const BATCH: usize = 4096;
const LR: f32 = 0.05;
const EPS: f32 = 1e-10;
const TURNS: usize = 15;
const BATCHES_PER_TURN: usize = 250;
const SHARE: Share = Share { samples: 1, loss: 0.0 };

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn endpoint(secret: Secret, transport: &str) -> Result<Endpoint> {
    let mut config = Config::new(secret);
    config.transport = transport.parse()?;
    Ok(Endpoint::new(config)?)
}

/// Binds this thread, and those that it starts, to one of the cores that it may use.
fn pin_to_core(position: usize) -> Result<()> {
    let allowed = sched_getaffinity(None)?;
    let cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
    let mut only = CpuSet::new();
    only.set(cores.take(position + 1).last().ok_or("no core")?);
    Ok(sched_setaffinity(None, &only)?)
}

fn main() -> Result<()> {
    let argument = |position, default: &str| std::env::args().nth(position).unwrap_or(default.into());
    let (path, transport) = (argument(1, "auto"), argument(2, "shm"));
    if path == "shard" {
        let endpoint = endpoint(Secret::new(&std::env::var("FARPULL_SECRET")?)?, &transport)?;
        pin_to_core(1)?;
        let mut config = ShardConfig::default();
        config.join_timeout = Duration::from_secs(30);
        let shard = Shard::bind(&endpoint, "127.0.0.1:0", config)?;
        println!("{}", shard.address());
        return Ok(shard.serve()?);
    }
    let secret = Secret::random();
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["shard", &transport]).env("FARPULL_SECRET", secret.expose());
    let mut shard = command.stdout(Stdio::piped()).spawn()?;
    let address =
        BufReader::new(shard.stdout.take().ok_or("no pipe")?).lines().next().ok_or("no shard")??;
    let endpoint = endpoint(secret, &transport)?;
    pin_to_core(0)?;
    let mut config = ClientConfig::new(0, 1);
    (config.pull, config.remembered_rows) = (path.parse()?, 2 * ROWS);
    measure(Client::connect(&endpoint, &[address], config)?, shard.id())?;
    shard.wait()?;
    Ok(())
}

fn measure(mut client: Client, shard_pid: u32) -> Result<()> {
    let mut rng = SmallRng::seed_from_u64(1);
    let ids: Vec<u64> = (0..ROWS).map(|_| rng.random()).collect();
    let gradients: Vec<f32> = (0..BATCH * DIM).map(|_| rng.random_range(-1.0..1.0)).collect();
    let (mut ours, mut theirs) = (vec![0.0; BATCH * DIM], vec![0.0; BATCH * DIM]);
    let table = client.table(&TableSpec::new("rows", DIM, Optimizer::Adagrad { lr: LR, eps: EPS }))?;
    let mut bare = Bare::new(&ids);

    let empty_bytes = resident_bytes(shard_pid)?;
    for ids in ids.chunks(BATCH) {
        let (gradients, floats) = (&gradients[..ids.len() * DIM], ids.len() * DIM);
        client.step(
            SHARE,
            &[Push::rows(table, ids, gradients)],
            &mut [Pull::rows(table, ids, &mut ours[..floats])],
        )?;
        bare.push(ids, gradients);
        bare.pull(ids, &mut theirs[..floats]);
        if ours.iter().zip(&theirs).any(|(ours, theirs)| (ours - theirs).abs() > 1e-6) {
            return Err("the shard and the bare loop disagree".into());
        }
    }
    let overhead =
        (resident_bytes(shard_pid)? - empty_bytes) as f64 / ROWS as f64 - (2 * DIM * size_of::<f32>()) as f64;

    let mut rates: [Vec<f64>; 4] = Default::default();
    for _ in 0..TURNS {
        for (side, rates) in rates.iter_mut().enumerate() {
            let drawn: Vec<u64> =
                (0..BATCHES_PER_TURN * BATCH).map(|_| ids[rng.random_range(0..ROWS)]).collect();
            let began = Instant::now();
            for ids in drawn.chunks(BATCH) {
                match side {
                    0 => client.pull(&mut [Pull::rows(table, ids, &mut ours)])?,
                    1 => bare.pull(ids, std::hint::black_box(&mut theirs)),
                    2 => _ = client.step(SHARE, &[Push::rows(table, ids, &gradients)], &mut [])?,
                    _ => bare.push(ids, &gradients),
                }
            }
            rates.push(drawn.len() as f64 / began.elapsed().as_secs_f64() / 1e6);
        }
    }
    let [pull, bare_pull, push, bare_push] = rates.map(|mut rates| {
        rates.sort_by(f64::total_cmp);
        rates[rates.len() / 2]
    });
    let report = serde_json::json!({
        "rows": ROWS, "dim": DIM, "batch": BATCH, "overhead_bytes_per_row": overhead,
        "pull": pull, "bare_pull": bare_pull, "push": push, "bare_push": bare_push,
    });
    println!("{report}");
    Ok(())
}

fn resident_bytes(pid: u32) -> Result<u64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).ok_or("no VmRSS")?;
    Ok(line.trim_end_matches("kB").trim().parse::<u64>()? << 10)
}
