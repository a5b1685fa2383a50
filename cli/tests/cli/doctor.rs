//! `farpull doctor` on this host. Its judgement of other hosts is tested on made-up facts, beside its code.

use serde_json::Value;

use crate::support::Site;

/// The details of the findings that have this topic and level.
fn details<'a>(report: &'a Value, topic: &str, level: &str) -> Vec<&'a str> {
    let findings = report["findings"].as_array().unwrap().iter();
    let wanted = findings.filter(|finding| finding["topic"] == topic && finding["level"] == level);
    wanted.map(|finding| finding["detail"].as_str().unwrap()).collect()
}

/// Whether or not this host has faults.
fn report(stdout: &str) -> Value {
    serde_json::from_str(stdout).unwrap()
}

#[test]
fn each_back_end_is_tried_and_the_status_follows_the_faults() {
    let ended = Site::new().run("doctor --json");
    let report = report(&ended.stdout);
    let trials = details(&report, "loopback", "ok");
    assert!(trials[0].starts_with("shm: ") && trials[1].starts_with("tcp: "), "{report}");
    assert_eq!(ended.status.code(), Some(i32::from(report["faults"] != 0)));
    assert!(Site::new().run("doctor --transport tcp").output().contains("faults: 0"));
}

#[test]
fn a_back_end_that_cannot_work_is_a_fault_with_a_fix() {
    let site = Site::new();
    let ended = site.script(r#"set -o pipefail; (ulimit -f 1; exec "$0" doctor --transport shm 2>&1) | cat"#);
    assert_eq!(ended.status.code(), Some(1), "{ended:#?}");
    assert!(ended.stdout.contains("FAULT    loopback") && ended.stdout.contains("ulimit -f"), "{ended:#?}");
    let ended = site.run("doctor --rdma-device absent --json");
    assert_eq!((ended.status.code(), details(&report(&ended.stdout), "RDMA", "fault").len()), (Some(1), 1));
    site.run("doctor --table-size lots").assert_fails(2, &["--table-size"]);
}

#[test]
fn both_hosts_report_the_path_and_a_wrong_secret_is_refused() {
    let script = r#"
        export FARPULL_SECRET=right
        mkfifo log
        "$0" doctor --listen 127.0.0.1:0 --transport tcp --json >listener.json 2>log &
        exec 3<log
        until [ "$word" = listening ]; do read -r word _ address <&3 || exit 9; done
        FARPULL_SECRET=wrong "$0" doctor --peer "$address" --transport tcp
        [ $? = 2 ] && "$0" doctor --peer "$address" --transport tcp --json && wait $! || { kill $!; exit 9; }
    "#;
    let site = Site::new();
    let ended = site.script(script);
    ended.assert_error(&["another secret"]);
    let (dialer, listener) =
        (ended.json(), report(&std::fs::read_to_string(site.path("listener.json")).unwrap()));
    assert!(details(&dialer, "peer", "ok")[0].starts_with("tcp: "), "{dialer}");
    assert_eq!(details(&dialer, "peer", "ok"), details(&listener, "peer", "ok"));
}

#[test]
fn a_peer_that_runs_another_command_is_told_so() {
    let site = Site::new();
    let listener = site.start("bench --listen 127.0.0.1:0");
    let ended = site.run(&format!("doctor --peer {} --json", listener.first_line()));
    assert!(details(&report(&ended.stdout), "peer", "fault")[0].contains("another farpull command"));
    listener.wait().assert_error(&["another farpull command"]);
}

#[test]
#[cfg(feature = "rdma")]
#[ignore = "needs an RDMA device"]
fn each_rdma_port_is_tried() {
    let report = report(&Site::new().run("doctor --transport rdma --json").stdout);
    let trials = details(&report, "loopback", "ok");
    assert!(!trials.is_empty() && trials.iter().all(|trial| trial.starts_with("rdma on ")), "{report}");
}
