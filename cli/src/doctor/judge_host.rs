//! Judges huge pages, NUMA and GPUs. Nothing here looks at the host.

use super::facts::{Facts, Gpu, Host};
use super::finding::{Finding, bytes};

const HUGE_PAGE_FOLDER: &str = "/sys/kernel/mm/transparent_hugepage";

pub fn judge(facts: &Facts) -> Vec<Finding> {
    let mut findings = vec![huge_pages(&facts.host), dev_shm(&facts.host), numa(facts)];
    findings.extend(gpus(facts));
    findings
}

fn huge_pages(host: &Host) -> Finding {
    const TOPIC: &str = "huge pages";
    let Some(private) = host.huge_pages.as_deref() else {
        return Finding::note(TOPIC, "this kernel shows no transparent huge pages; large tables are slower");
    };
    let shared = host.shared_huge_pages.as_deref().unwrap_or("deny");
    // From Linux 6.1 we collapse shared pages ourselves, unless that is denied.
    let shared_works = shared != "deny" && (shared != "never" || host.kernel_is_at_least((6, 1)));
    let modes = format!("{private} for private memory, {shared} for shared");
    let (mode, file) = match (private, shared_works) {
        ("never", _) => ("madvise", "enabled"),
        (_, false) => ("advise", "shmem_enabled"),
        (_, true) if shared == "never" => {
            return Finding::ok(TOPIC, format!("{modes}, where we make our own"));
        }
        (_, true) => return Finding::ok(TOPIC, modes),
    };
    let fix = format!("`echo {mode} | sudo tee {HUGE_PAGE_FOLDER}/{file}`");
    Finding::warning(TOPIC, format!("{modes}: look-ups in large tables miss the TLB"), fix)
}

fn dev_shm(host: &Host) -> Finding {
    let size = host.dev_shm_bytes.map_or("absent".into(), bytes);
    Finding::ok("/dev/shm", format!("{size}; that does not matter, since our shared memory is memfd"))
}

fn numa(Facts { rdma, host }: &Facts) -> Finding {
    const TOPIC: &str = "NUMA";
    if host.numa_nodes.len() < 2 {
        return Finding::ok(TOPIC, "one node");
    }
    let mut lines = vec![format!(
        "{} nodes; keep each process on one, near its NIC: `numactl -N NODE -m NODE farpull ...`",
        host.numa_nodes.len()
    )];
    for node in &host.numa_nodes {
        let here = Some(node.number);
        let nics =
            rdma.devices.iter().filter(|nic| nic.numa_node == here).map(|nic| format!(", {}", nic.name));
        let gpus = host.gpus.iter().filter(|gpu| gpu.numa_node == here);
        let near: String = nics.chain(gpus.map(|gpu| format!(", GPU {}", gpu.pci_address))).collect();
        lines.push(format!("node {}: CPUs {}{near}", node.number, node.cpus));
    }
    Finding::note(TOPIC, lines.join("\n"))
}

fn gpus(facts: &Facts) -> Vec<Finding> {
    const TOPIC: &str = "GPU";
    let Host { gpus, nvidia_driver, .. } = &facts.host;
    let name = |gpu: &Gpu| format!("{} at {}", gpu.model.as_deref().unwrap_or("NVIDIA GPU"), gpu.pci_address);
    let names = gpus.iter().map(name).collect::<Vec<_>>().join("\n");
    match nvidia_driver {
        _ if gpus.is_empty() => vec![Finding::note(TOPIC, "no NVIDIA GPU: training runs on the CPU")],
        None => vec![Finding::warning(
            TOPIC,
            format!("{names}\nNVIDIA's driver is not loaded, so training runs on the CPU"),
            "install the driver and `sudo modprobe nvidia`; in a container, `--gpus all`",
        )],
        Some(driver) => {
            let mut findings = vec![Finding::ok(TOPIC, format!("{names}\n{driver}"))];
            findings.extend(gpu_direct(facts, driver));
            findings
        }
    }
}

fn gpu_direct(Facts { rdma, host }: &Facts, driver: &str) -> Vec<Finding> {
    const TOPIC: &str = "GPUDirect";
    let nodes: Vec<_> = rdma.usable_ports().map(|(device, _)| device.numa_node).collect();
    if nodes.is_empty() {
        return vec![Finding::note(TOPIC, "it needs a usable RDMA port")];
    }
    let has_dma_buf = driver.contains("Open Kernel Module") && host.kernel_is_at_least((5, 12));
    let mut findings = vec![match (has_dma_buf, host.has_peer_memory_module) {
        (true, _) => Finding::ok(TOPIC, "the kernel and NVIDIA's open driver offer dma-buf"),
        (_, true) => Finding::ok(TOPIC, "nvidia-peermem is loaded"),
        _ => Finding::warning(
            TOPIC,
            "neither dma-buf nor nvidia-peermem is there, so a NIC cannot reach GPU memory",
            "`sudo modprobe nvidia-peermem`, or install NVIDIA's open driver on Linux 5.12 or later",
        ),
    }];
    let is_far =
        |gpu: &&Gpu| gpu.numa_node.is_some() && nodes.iter().all(|&n| n.is_some() && n != gpu.numa_node);
    findings.extend(host.gpus.iter().filter(is_far).map(|gpu| {
        Finding::note(TOPIC, format!("GPU {} has no usable port on its own NUMA node", gpu.pci_address))
    }));
    findings
}
