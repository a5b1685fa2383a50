//! Our cost per chained work request on a NIC that does nothing, against a bare loop over the same post and
//! poll calls.

use std::hint::black_box;
use std::time::{Duration, Instant};

use farpull_transport::simulated::{BareLoop, HostSpec, SimulatedNetwork};
use farpull_transport::{Batch, Config, Connection, Endpoint, Error, Remote, Secret, Transport};

const ROW_BYTES: usize = 128;
const TABLE_ROWS: usize = 1 << 14;
const REQUESTS_PER_SAMPLE: usize = 1 << 16;
const SAMPLES: usize = 101;

fn endpoint(network: &SimulatedNetwork, secret: &Secret) -> Result<Endpoint, Error> {
    let mut config = Config::new(secret.clone());
    config.transport = Transport::Rdma;
    config.rdma.simulated_nic = Some(network.host(HostSpec { does_nothing: true, ..HostSpec::default() }));
    Endpoint::new(config)
}

fn fill(batch: &mut Batch, table: Remote, offsets: &[u64]) -> Result<(), Error> {
    batch.clear();
    for (row, &offset) in offsets.iter().enumerate() {
        batch.read(table, offset, Some(row * ROW_BYTES..(row + 1) * ROW_BYTES))?;
    }
    Ok(())
}

fn run(connection: &mut Connection, batch: Batch) -> Result<Batch, Error> {
    connection.post(batch)?;
    connection.wait_completed(Duration::from_secs(1))
}

fn median_ns_per_request(mut samples: Vec<Duration>) -> f64 {
    samples.sort();
    samples[SAMPLES / 2].as_nanos() as f64 / REQUESTS_PER_SAMPLE as f64
}

fn main() -> Result<(), Error> {
    let (network, secret) = (SimulatedNetwork::new(0), Secret::random());
    let (client, server) = (endpoint(&network, &secret)?, endpoint(&network, &secret)?);
    let listener = server.listen("127.0.0.1:0")?;
    let mut connection = client.connect(&listener.address().to_string())?;
    let region = server.region(TABLE_ROWS * ROW_BYTES)?;
    let table = connection.open(&region.key());

    println!("ns per read of one scattered row, median of {SAMPLES} interleaved samples");
    println!("chain    bare  posted (ratio)  built and posted (ratio)");
    for length in [16, 64, 128, 512, 4096] {
        let offsets: Vec<_> = (0..length).map(|row| (row * 7919 % TABLE_ROWS * ROW_BYTES) as u64).collect();
        let (mut bare, mut batch) = (BareLoop::new(), client.batch(length * ROW_BYTES)?);
        fill(&mut batch, table, &offsets)?;
        let mut samples = [const { Vec::new() }; 3];
        for way in (0..3).cycle().take(3 * SAMPLES) {
            let began = Instant::now();
            for _ in 0..REQUESTS_PER_SAMPLE / length {
                if way == 0 {
                    bare.run(black_box(&offsets), ROW_BYTES as u32);
                    continue;
                }
                if way == 2 {
                    fill(&mut batch, table, black_box(&offsets))?;
                }
                batch = run(&mut connection, batch)?;
            }
            samples[way].push(began.elapsed());
        }
        let [bare, posted, built] = samples.map(median_ns_per_request);
        println!(
            "{length:5} {bare:7.2} {posted:7.2} ({:5.2}) {built:17.2} ({:5.2})",
            posted / bare,
            built / bare
        );
    }
    Ok(())
}
