//! What a host is like, with no judgement. A file that cannot be read leaves its fact unknown.

use std::fs;
use std::path::{Path, PathBuf};

use farpull_transport::inventory::Inventory;
use serde::{Deserialize, Serialize};

const CAP_IPC_LOCK: u32 = 14;
const NVIDIA_VENDOR: &str = "0x10de";
/// PCI's base class of display and 3D controllers.
const DISPLAY_CLASS: &str = "0x03";

#[derive(Debug, Default, Serialize)]
pub struct Facts {
    pub rdma: Rdma,
    pub host: Host,
}

/// The part of the transport's inventory that is judged, and shown to a peer.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Rdma {
    pub built_with_rdma: bool,
    pub devices: Vec<Device>,
    /// `None` if unlimited.
    pub memlock_limit_bytes: Option<u64>,
    /// Why no port can be used.
    pub problem: Option<String>,
}

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Device {
    pub name: String,
    pub numa_node: Option<u32>,
    /// `None` for a device that is software.
    pub pci_address: Option<String>,
    pub ports: Vec<Port>,
    pub problem: Option<String>,
}

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Port {
    pub number: u8,
    pub state: String,
    /// `infiniband` or `ethernet`.
    pub link_layer: String,
    pub mtu_bytes: u32,
    pub rate_gbps: Option<f64>,
    pub lid: u16,
    pub gids: Vec<Gid>,
    pub chosen_gid: Option<Gid>,
    pub problem: Option<String>,
    /// The network interface under a RoCE port.
    #[serde(default)]
    pub interface: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Gid {
    pub index: u8,
    pub gid: std::net::Ipv6Addr,
    /// `infiniband`, `roce_v1` or `roce_v2`.
    pub kind: String,
}

#[derive(Debug, Default, PartialEq, Serialize)]
pub struct Host {
    pub kernel: Option<String>,
    /// Whether `CAP_IPC_LOCK` frees this process from the locked-memory limit.
    pub may_lock_anything: bool,
    /// The selected mode of transparent huge pages, for private and for shared memory.
    pub huge_pages: Option<String>,
    pub shared_huge_pages: Option<String>,
    pub dev_shm_bytes: Option<u64>,
    pub numa_nodes: Vec<NumaNode>,
    /// PCI addresses of Mellanox adapters, which are there even when their RDMA driver is not.
    pub rdma_adapters: Vec<String>,
    pub gpus: Vec<Gpu>,
    /// The first line of the NVIDIA driver's account of itself.
    pub nvidia_driver: Option<String>,
    pub has_peer_memory_module: bool,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct NumaNode {
    pub number: u32,
    pub cpus: String,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Gpu {
    pub pci_address: String,
    pub model: Option<String>,
    pub numa_node: Option<u32>,
}

impl Facts {
    pub fn gather(inventory: &Inventory) -> Self {
        let root = Path::new("/");
        let fields = serde_json::to_value(inventory).and_then(serde_json::from_value);
        let mut rdma: Rdma = fields.expect("these are the inventory's own fields");
        rdma.name_interfaces(root);
        Self { rdma, host: Host::read(root) }
    }
}

impl Rdma {
    /// The ports that an endpoint would use.
    pub fn usable_ports(&self) -> impl Iterator<Item = (&Device, &Port)> {
        let devices = self.devices.iter().filter(|device| self.problem.is_none() && device.problem.is_none());
        let ports = devices.flat_map(|device| device.ports.iter().map(move |port| (device, port)));
        ports.filter(|(_, port)| port.problem.is_none())
    }

    fn name_interfaces(&mut self, root: &Path) {
        for Device { name, ports, .. } in &mut self.devices {
            for port in ports {
                let index = port.chosen_gid.as_ref().map_or(0, |gid| gid.index);
                let file =
                    format!("sys/class/infiniband/{name}/ports/{}/gid_attrs/ndevs/{index}", port.number);
                port.interface = text(root.join(file));
            }
        }
    }
}

impl Host {
    /// `root` holds `proc`, `sys` and `dev`.
    pub fn read(root: &Path) -> Self {
        let huge_page_mode = |file| {
            let modes = text(root.join("sys/kernel/mm/transparent_hugepage").join(file))?;
            Some(modes.split_once('[')?.1.split_once(']')?.0.to_owned())
        };
        let dev_shm = rustix::fs::statvfs(root.join("dev/shm")).ok();
        let peer_memory = ["sys/module/nvidia_peermem", "sys/kernel/mm/memory_peers/nv_mem"];
        Self {
            kernel: text(root.join("proc/sys/kernel/osrelease")),
            may_lock_anything: may_lock_anything(root).unwrap_or(false),
            huge_pages: huge_page_mode("enabled"),
            shared_huge_pages: huge_page_mode("shmem_enabled"),
            dev_shm_bytes: dev_shm.map(|sizes| sizes.f_blocks.saturating_mul(sizes.f_frsize)),
            numa_nodes: numa_nodes(root),
            rdma_adapters: rdma_adapters(root),
            gpus: gpus(root),
            nvidia_driver: text(root.join("proc/driver/nvidia/version"))
                .and_then(|version| Some(version.lines().next()?.to_owned())),
            has_peer_memory_module: peer_memory.iter().any(|path| root.join(path).exists()),
        }
    }

    pub fn kernel_is_at_least(&self, wanted: (u32, u32)) -> bool {
        let mut numbers =
            self.kernel.iter().flat_map(|kernel| kernel.split(['.', '-'])).map_while(|n| n.parse().ok());
        numbers.next().zip(numbers.next()).is_some_and(|version| version >= wanted)
    }
}

fn text(path: PathBuf) -> Option<String> {
    fs::read_to_string(path).ok().map(|text| text.trim().to_owned())
}

/// The value of a line such as `Name: value`.
fn field(path: PathBuf, name: &str) -> Option<String> {
    text(path)?.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().to_owned()))
}

/// A folder's entries by name, in order.
fn entries(folder: PathBuf) -> Vec<(String, PathBuf)> {
    let listing = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut entries: Vec<_> =
        listing.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path())).collect();
    entries.sort();
    entries
}

fn may_lock_anything(root: &Path) -> Option<bool> {
    let capabilities = u64::from_str_radix(&field(root.join("proc/self/status"), "CapEff")?, 16).ok()?;
    // The kernel honours the capability only outside user namespaces.
    let is_outermost = text(root.join("proc/self/uid_map"))
        .is_none_or(|map| map.split_whitespace().eq(["0", "0", "4294967295"]));
    Some(is_outermost && capabilities >> CAP_IPC_LOCK & 1 == 1)
}

fn numa_nodes(root: &Path) -> Vec<NumaNode> {
    let node = |(name, path): (String, PathBuf)| {
        Some(NumaNode { number: name.strip_prefix("node")?.parse().ok()?, cpus: text(path.join("cpulist"))? })
    };
    let mut nodes: Vec<_> =
        entries(root.join("sys/devices/system/node")).into_iter().filter_map(node).collect();
    nodes.sort_by_key(|node| node.number);
    nodes
}

fn pci_devices(root: &Path, vendor: &str, class: &str) -> Vec<(String, PathBuf)> {
    let has = |path: &Path, file, start| text(path.join(file)).is_some_and(|text| text.starts_with(start));
    let mut devices = entries(root.join("sys/bus/pci/devices"));
    devices.retain(|(_, path)| has(path, "vendor", vendor) && has(path, "class", class));
    devices
}

fn rdma_adapters(root: &Path) -> Vec<String> {
    const MELLANOX_VENDOR: &str = "0x15b3";
    const NETWORK_CLASS: &str = "0x02";
    pci_devices(root, MELLANOX_VENDOR, NETWORK_CLASS).into_iter().map(|(address, _)| address).collect()
}

fn gpus(root: &Path) -> Vec<Gpu> {
    let gpu = |(pci_address, path): (String, PathBuf)| Gpu {
        model: field(root.join(format!("proc/driver/nvidia/gpus/{pci_address}/information")), "Model"),
        numa_node: text(path.join("numa_node")).and_then(|node| node.parse().ok()),
        pci_address,
    };
    pci_devices(root, NVIDIA_VENDOR, DISPLAY_CLASS).into_iter().map(gpu).collect()
}
