//! Judges devices, ports and the locked-memory limit. Nothing here looks at the host.

use std::net::IpAddr;

use super::facts::{Device, Facts, Gid, Port, Rdma};
use super::finding::{Finding, bytes};

const MTU_BEST: u32 = 4096;
/// Queues, inboxes and buffers of a job with some dozens of peers.
const OVERHEAD_BYTES: u64 = 64 << 20;

/// What the user means to run.
#[derive(Clone, Copy)]
pub struct Needs {
    /// Whether a flag asks for RDMA.
    pub rdma: bool,
    /// The rows of one shard.
    pub table_bytes: u64,
}

pub fn judge(facts: &Facts, needs: Needs) -> Vec<Finding> {
    let mut findings = vec![overall(facts, needs)];
    let has_alternative = facts.rdma.usable_ports().next().is_some();
    for device in &facts.rdma.devices {
        let is_own = |problem: &&String| !is_reported(&facts.rdma, problem);
        if let Some(problem) = device.problem.as_ref().filter(is_own) {
            let fix = format!("see `ibv_devinfo -d {}` and `dmesg`", device.name);
            findings.push(Finding::fault(&device.name, problem, fix).softened_if(has_alternative));
        }
        let of_ports = device.ports.iter().flat_map(|port| judge_port(device, port));
        findings.extend(of_ports.map(|finding| finding.softened_if(has_alternative)));
    }
    findings.push(memlock(facts, needs));
    findings
}

fn is_reported(rdma: &Rdma, problem: &str) -> bool {
    rdma.problem.as_ref().is_some_and(|overall| overall.contains(problem))
}

fn overall(Facts { rdma, host }: &Facts, needs: Needs) -> Finding {
    const TOPIC: &str = "RDMA";
    let Some(problem) = &rdma.problem else {
        let ports: Vec<_> = rdma.usable_ports().map(|(device, port)| port_name(device, port)).collect();
        return Finding::ok(TOPIC, format!("usable: {}", ports.join(", ")));
    };
    let has_devices = !rdma.devices.is_empty();
    if !has_devices && !needs.rdma {
        return match host.rdma_adapters.as_slice() {
            [] => {
                Finding::note(TOPIC, "no device: jobs use shared memory within a host and TCP between hosts")
            }
            adapters => Finding::warning(
                TOPIC,
                format!("no device, though there are Mellanox adapters at {}", adapters.join(", ")),
                "`sudo modprobe -a mlx5_ib ib_uverbs`; in a container, `--device /dev/infiniband`",
            ),
        };
    }
    let fix = if !rdma.built_with_rdma {
        "rebuild with `cargo build --release -p farpull --features rdma`"
    } else if !has_devices {
        "`rdma link` lists the devices; `sudo modprobe -a mlx5_ib ib_uverbs` loads the usual driver"
    } else if rdma.devices.iter().all(|device| device.ports.is_empty()) {
        "`sudo apt-get install libibverbs1 ibverbs-providers` and `sudo modprobe ib_uverbs`; \
         in a container, `--device /dev/infiniband`"
    } else {
        "`rdma link` lists the ports; check the flags, and mend a port as shown below"
    };
    Finding::fault(TOPIC, problem, fix)
}

pub fn port_name(device: &Device, port: &Port) -> String {
    format!("{} port {}", device.name, port.number)
}

fn judge_port(device: &Device, port: &Port) -> Vec<Finding> {
    let (topic, is_infiniband) = (port_name(device, port), port.link_layer == "infiniband");
    let interface = port.interface.as_deref().unwrap_or("INTERFACE");
    let description = describe(device, port);
    if let Some(problem) = &port.problem {
        let fix = match (port.state.as_str(), is_infiniband) {
            ("initializing" | "armed", true) => {
                "`sudo systemctl start opensm` on one host of the fabric".into()
            }
            ("active", false) if port.gids.is_empty() => {
                format!("`sudo ip address add ADDRESS/PREFIX dev {interface}`")
            }
            ("active", _) => "choose --gid-index and --partition from the port's tables, or omit them".into(),
            (_, true) => format!("check the cable and the switch: `ibstat {} {}`", device.name, port.number),
            (_, false) => format!("`sudo ip link set {interface} up`, and check the cable"),
        };
        return vec![Finding::fault(&topic, format!("{problem}\n{description}"), fix)];
    }
    let mut findings = vec![Finding::ok(&topic, description)];
    if let Some(gid) = port.chosen_gid.as_ref().filter(|gid| !is_infiniband && !is_routable(gid)) {
        let fix = match port.gids.iter().find(|gid| is_routable(gid)) {
            Some(better) => format!("use `--gid-index {}`", better.index),
            None => format!("`sudo ip address add ADDRESS/PREFIX dev {interface}`"),
        };
        findings.push(Finding::warning(
            &topic,
            format!("GID {} reaches only its own segment", gid.index),
            fix,
        ));
    }
    if port.mtu_bytes < MTU_BEST {
        let fix = match is_infiniband {
            true => {
                "raise the MTU on the switch ports; `sudo smpquery portinfo LID` shows their limit".into()
            }
            false => {
                format!("`sudo ip link set {interface} mtu 4200` on every host, if the switches allow it")
            }
        };
        let detail = format!("MTU {} costs bandwidth; {MTU_BEST} is best", port.mtu_bytes);
        findings.push(Finding::warning(&topic, detail, fix));
    }
    findings
}

fn is_routable(gid: &Gid) -> bool {
    let is_link_local = match gid.gid.to_canonical() {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    gid.kind == "roce_v2" && !is_link_local
}

fn describe(device: &Device, port: &Port) -> String {
    let link = match (port.link_layer.as_str(), &port.interface) {
        ("infiniband", _) => format!("InfiniBand, LID {}", port.lid),
        (_, Some(interface)) => format!("Ethernet (RoCE) on {interface}"),
        (_, None) => "Ethernet (RoCE)".into(),
    };
    let mut parts = vec![port.state.clone(), link, format!("MTU {}", port.mtu_bytes)];
    match &device.pci_address {
        Some(address) => {
            parts.extend(port.rate_gbps.map(|rate| format!("{rate} Gb/s")));
            parts.push(format!("PCI {address}"));
        }
        None => parts.push("not on PCI".into()),
    }
    parts.extend(device.numa_node.map(|node| format!("NUMA node {node}")));
    let gids = port.gids.iter().map(|gid| {
        let mark = if port.chosen_gid.as_ref() == Some(gid) { "  <- our choice" } else { "" };
        format!("\nGID {:<3} {:<10} {}{mark}", gid.index, gid.kind, gid.gid.to_canonical())
    });
    parts.join(", ") + &gids.collect::<String>()
}

fn memlock(Facts { rdma, host }: &Facts, needs: Needs) -> Finding {
    const TOPIC: &str = "locked memory";
    let Some(limit) = rdma.memlock_limit_bytes else { return Finding::ok(TOPIC, "unlimited") };
    let stated = format!("limited to {}", bytes(limit));
    let is_used = |device: &&Device| rdma.usable_ports().any(|(used, _)| used.name == device.name);
    let devices = rdma.devices.iter().filter(is_used).count() as u64;
    if devices == 0 {
        return Finding::note(TOPIC, format!("{stated}, which matters only with RDMA"));
    }
    if host.may_lock_anything {
        let detail = format!("{stated}; CAP_IPC_LOCK exempts this process, so check again as the job's user");
        return Finding::note(TOPIC, detail);
    }
    // Slabs grow by an eighth of the table, and each device's registration counts in full.
    let pinned = needs.table_bytes.saturating_add(needs.table_bytes / 8).saturating_add(OVERHEAD_BYTES);
    let needed = pinned.saturating_mul(devices);
    let detail = format!(
        "{stated}; a shard with {} of rows (--table-size) pins about {} with {devices} device{}",
        bytes(needs.table_bytes),
        bytes(needed),
        if devices == 1 { "" } else { "s" },
    );
    if limit >= needed {
        return Finding::ok(TOPIC, detail);
    }
    let fix = "`ulimit -l unlimited`, after `* - memlock unlimited` in /etc/security/limits.conf; \
               Docker `--ulimit memlock=-1`; systemd `LimitMEMLOCK=infinity`; \
               Slurm `PropagateResourceLimitsExcept=MEMLOCK`";
    Finding::fault(TOPIC, detail, fix)
}

/// What stands between our ports and a peer's. `None` if RDMA can be tried.
pub fn obstacle(ours: &Rdma, theirs: &Rdma, needs: Needs) -> Option<Finding> {
    const TOPIC: &str = "peer RDMA";
    let layers =
        |rdma: &Rdma| -> Vec<_> { rdma.usable_ports().map(|(_, port)| port.link_layer.clone()).collect() };
    let (our_layers, their_layers) = (layers(ours), layers(theirs));
    let (detail, fix) = match (our_layers.first(), their_layers.first()) {
        _ if our_layers.iter().any(|layer| their_layers.contains(layer)) => return None,
        (None, None) if !needs.rdma => return Some(Finding::note(TOPIC, "neither host has a usable port")),
        (Some(ours), Some(theirs)) => (
            format!("one host is on {ours} and the other on {theirs}, which cannot talk"),
            "set both to one link layer, as with `sudo mlxconfig -d DEVICE set LINK_TYPE_P1=IB`",
        ),
        (Some(_), None) => ("the listening host has no usable port".into(), "see that host's report"),
        (None, _) => ("the host that ran --peer has no usable port".into(), "see that host's report"),
    };
    Some(Finding::fault(TOPIC, detail, fix).softened_if(!needs.rdma))
}

pub fn mtu_difference(ours: &Rdma, theirs: &Rdma) -> Option<Finding> {
    let largest = |rdma: &Rdma| rdma.usable_ports().map(|(_, port)| port.mtu_bytes).max();
    let (ours, theirs) = largest(ours).zip(largest(theirs)).filter(|(ours, theirs)| ours != theirs)?;
    Some(Finding::note("peer MTU", format!("{ours} against {theirs}: both will use {}", ours.min(theirs))))
}
