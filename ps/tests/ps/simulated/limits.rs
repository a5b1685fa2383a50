//! Tables that are larger than a region, or than the memory that may be locked.

use farpull_ps::{Client, Error, Optimizer, PullPath, Push, TableSpec};
use farpull_transport::Transport;
use farpull_transport::simulated::HostSpec;

use super::Cluster;
use crate::support::{ONE_SAMPLE, Setup, alone, pull};

/// Rows of 100 bytes, which divide no region.
const DIM: usize = 25;
const ROWS_PER_STEP: usize = 8192;
const PATHS: [PullPath; 2] = [PullPath::Direct, PullPath::Gathered];

/// Grows a table to `bytes`, reading each new row at once, and then checks that every float is its own.
fn grow_and_check(client: &mut Client, bytes: usize) -> Result<(), Error> {
    let table = client.table(&TableSpec::new("t", DIM, Optimizer::sgd(1.0)))?;
    let ids: Vec<u64> = (0..bytes.div_ceil(DIM * size_of::<f32>()) as u64).collect();
    let rows: Vec<f32> = (0..ids.len() * DIM).map(|position| position as f32).collect();
    for (ids, rows) in ids.chunks(ROWS_PER_STEP).zip(rows.chunks(ROWS_PER_STEP * DIM)) {
        let gradients: Vec<f32> = rows.iter().map(|value| -value).collect();
        client.step(ONE_SAMPLE, &[Push::rows(table, ids, &gradients)], &mut [])?;
        assert!(pull(client, table, DIM, ids) == rows);
    }
    assert!(pull(client, table, DIM, &ids) == rows);
    let is_direct = client.config().pull == PullPath::Direct;
    assert_eq!(client.stats().rows_pulled_direct, if is_direct { ids.len() as u64 } else { 0 });
    Ok(())
}

fn with_shard_limit(memlock_bytes: u64) -> Cluster {
    Cluster::new(
        1,
        HostSpec::default(),
        HostSpec { memlock_bytes: Some(memlock_bytes), ..HostSpec::default() },
    )
}

#[test]
fn no_row_spans_two_regions() {
    let host = HostSpec { region_bytes_max: 1 << 20, ..HostSpec::default() };
    for path in PATHS {
        let cluster = Cluster::new(1, host.clone(), host.clone());
        let (_, shards) = cluster.run(&Setup::new(Transport::Rdma, 1, 1).with_pull(path), |_, mut client| {
            grow_and_check(&mut client, 5 << 20).unwrap();
            assert_eq!(client.transports(), [Transport::Rdma]);
        });
        assert!(shards[0].is_ok() && cluster.workers.bytes_moved(0) > 5 << 20, "{shards:?}");
    }
}

#[test]
fn auto_moves_to_tcp_at_the_locked_memory_limit_and_says_so() {
    let log = alone(|| {
        // The first limit is met on connecting, and the second while the table grows.
        for (limit, at_first) in [(64 << 10, Transport::Tcp), (6 << 20, Transport::Rdma)] {
            for path in PATHS {
                let setup = Setup::new(Transport::Auto, 1, 1).with_pull(path);
                let (_, shards) = with_shard_limit(limit).run(&setup, |_, mut client| {
                    assert_eq!(client.transports(), [at_first]);
                    grow_and_check(&mut client, 16 << 20).unwrap();
                    assert!(path == PullPath::Gathered || client.transports() == [Transport::Tcp]);
                });
                assert!(shards[0].is_ok(), "{shards:?}");
            }
        }
    });
    let Some(log) = log else { return };
    for limit in ["limit is 65536 bytes", "limit is 6291456 bytes"] {
        let moves =
            log.lines().filter(|line| line.contains("moving from RDMA to TCP") && line.contains(limit));
        assert_eq!(moves.count(), PATHS.len(), "{log}");
    }
}

#[test]
fn rdma_fails_at_the_locked_memory_limit_with_the_figures() {
    let (errors, shards) = with_shard_limit(6 << 20)
        .run(&Setup::new(Transport::Rdma, 1, 1), |_, mut client| {
            grow_and_check(&mut client, 16 << 20).unwrap_err().to_string()
        });
    assert!(matches!(shards[0], Err(Error::TableFull { .. })), "{shards:?}");
    for words in
        ["table \"t\"", "cannot pin 4194304 bytes", "bytes pinned", "limit is 6291456 bytes", "ulimit -l"]
    {
        assert!(errors[0].contains(words), "{errors:?}");
    }
}
