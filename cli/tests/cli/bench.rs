//! `farpull bench`. No test looks at how fast anything is.

use std::fs;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::Value;

use crate::support::Site;

const SWEEPS: [(&str, usize); 6] = [
    ("latency --op put --size 1,8", 2),
    ("latency --size 7,70000 --gather 1,7", 8),
    ("bandwidth --size 1001 --gather 1,40 --depth 1,5", 8),
    ("pull --size 4,1028 --rows 300 --table-rows 1000", 4),
    ("push --size 12 --rows 1,300 --table-rows 1000", 2),
    ("allreduce --size 4,300000", 2),
];

fn assert_sound(report: &Value, transport: &str, points: usize) {
    let results = report["results"].as_array().unwrap();
    assert_eq!((report["transport"].as_str(), results.len()), (Some(transport), points), "{report}");
    for result in results {
        let figure = |name: &str| result[name].as_f64().unwrap();
        let times = ["min_us", "p50_us", "p99_us", "p999_us", "max_us"].map(figure);
        assert!(times[0] > 0.0 && times.is_sorted() && figure("iterations") >= 1.0, "{result}");
        let bytes = figure("bytes") * result["rows"].as_f64().unwrap_or(1.0);
        let mebibytes = figure("operations_per_s") * bytes / 1048576.0;
        assert!((figure("mib_per_s") / mebibytes - 1.0).abs() < 1e-9, "{result}");
        assert_eq!(result["half_round_trip"], report["test"] == "latency" && result["op"] != "read");
    }
}

fn sweep_everything(transport: &str) {
    let site = Site::new();
    for (sweep, points) in SWEEPS {
        let args = format!("bench {sweep} --transport {transport} --duration 0.005 --events --json");
        assert_sound(&site.run(&args).json(), transport, points);
    }
}

#[test]
fn every_test_runs_over_shm() {
    sweep_everything("shm");
}

#[test]
fn every_test_runs_over_tcp() {
    sweep_everything("tcp");
}

#[test]
#[cfg(feature = "rdma")]
#[ignore = "needs an RDMA device"]
fn every_test_runs_over_rdma() {
    sweep_everything("rdma");
}

#[test]
fn a_listener_serves_whatever_its_peer_asks_and_then_ends() {
    let site = Site::new();
    for (sweep, points) in SWEEPS {
        let listener = site.start("bench --listen 127.0.0.1:0 --events");
        let args = format!("bench {sweep} --peer {} --transport tcp --events", listener.first_line());
        assert_sound(&site.run(&format!("{args} --duration 0.005 --json")).json(), "tcp", points);
        listener.wait().output();
    }
}

#[test]
fn the_table_says_what_it_shows_and_the_plot_has_each_line() {
    let site = Site::new();
    let table = site.run("bench latency --size 8,1KiB --gather 1,2 --duration 0.005 --plot out.svg").output();
    assert!(table.contains("over shm") && table.contains("half a round trip") && table.contains("p99.9[us]"));
    let is_row = |line: &&str| matches!(line.split_whitespace().next(), Some("read" | "write"));
    assert_eq!(table.lines().filter(is_row).count(), 8, "{table}");
    let plot = fs::read_to_string(site.path("out.svg")).unwrap();
    assert!(plot.contains("write, gather 1 p50") && plot.contains("read, gather 2 p99"), "{plot}");
    site.run("bench push --size 4 --rows 1 --table-rows 1 --duration 0.001 --plot out.svg").output();
    assert!(fs::read_to_string(site.path("out.svg")).unwrap().contains("million rows/s"));
}

#[test]
fn bad_arguments_are_refused_before_anything_runs() {
    let site = Site::new();
    let forty = vec!["64"; 40].join(",");
    for (args, phrase) in [
        ("", "required"),
        ("latency --size 0", "start at 1"),
        ("latency --size 18446744073709551615", "1 GiB"),
        ("latency --size lots", "4KiB"),
        ("latency --size 8 --gather 9", "9 pieces"),
        ("latency --gather 18446744073709551615", "pieces"),
        ("latency --depth 2", "--depth does not apply"),
        ("latency --op direct", "write or read"),
        ("latency --duration nan", "0.001 to 600"),
        ("latency --cpus 0,100000", "CPU"),
        ("latency --plot missing/out.svg", "missing/out.svg"),
        ("latency --peer nowhere", "HOST:PORT"),
        ("--listen 0.0.0.0:0", "needs a secret"),
        ("--listen 127.0.0.1:0 --size 8", "cannot be used with"),
        ("bandwidth --size 1GiB --depth 2", "1 GiB"),
        ("bandwidth --depth 5000", "4096"),
        ("bandwidth --size 4KiB --gather 4096 --depth 4096", "1048576"),
        (&format!("bandwidth --size {forty} --depth {forty}"), "1000 combinations"),
        ("pull --size 6", "multiple of 4"),
        ("pull --size 1MiB --rows 1", "32768"),
        ("push --rows 11 --table-rows 10", "--table-rows"),
        ("push --table-rows 18446744073709551615", "8 GiB"),
    ] {
        site.run(&format!("bench {args}")).assert_fails(2, &[phrase]);
    }
}

#[test]
fn no_end_outlives_the_command_and_a_dead_end_is_named() {
    let site = Site::new();
    let start = || site.start("bench latency --duration 600 --events");
    for signal in [Signal::KILL, Signal::TERM] {
        let running = start();
        running.child("local-bench 0");
        running.signal(signal);
        assert!(!running.wait_at_most(Duration::from_secs(30)).status.success());
    }
    let running = start();
    running.child("local-bench 0");
    rustix::process::kill_process(running.child("local-bench 1"), Signal::KILL).unwrap();
    running.wait().assert_fails(1, &["end 1 of the benchmark"]);
}
