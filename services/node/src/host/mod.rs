//! Reads the host's hardware and its usage from `/proc` and `/sys`.

mod networks;
mod platform;
mod usage;

use std::io;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use pillion_schemas::kinds::Platform;
use pillion_sys::network;

pub use networks::HostNetwork;
pub(crate) use usage::MemoryUsage;

#[derive(Clone, Debug)]
pub(crate) struct Host {
    root: PathBuf,
    /// This speed is read once: on some machines it follows the load, which would change the status at every pass.
    cpuinfo_mhz: Arc<OnceLock<Option<u32>>>,
}

pub(crate) struct Hardware {
    pub(crate) platform: Option<Platform>,
    /// Each online core has its clock speed here, in MHz.
    pub(crate) clocks: Vec<Option<u32>>,
    pub(crate) memory_bytes: u64,
    /// Each address comes with its interface's name.
    pub(crate) addresses: Vec<(String, IpAddr)>,
    pub(crate) default_interface: Option<String>,
    /// DMI gives the EC2 instance type. Instances on Xen, such as t2, have none there.
    pub(crate) instance_type: Option<String>,
}

impl Host {
    pub(crate) fn new(root: PathBuf) -> Self {
        Self { root, cpuinfo_mhz: Arc::default() }
    }

    fn read(&self, path: &str) -> io::Result<String> {
        let path = self.root.join(path);
        let bytes = std::fs::read(&path)
            .map_err(|e| io::Error::new(e.kind(), format!("cannot read {}: {e}", path.display())))?;
        // A mount table can name a path that is not UTF-8, and its other lines still count.
        Ok(String::from_utf8_lossy(&bytes).trim().into())
    }

    pub(crate) fn hardware(&self) -> io::Result<Hardware> {
        let on_ec2 = self.read("sys/class/dmi/id/sys_vendor").is_ok_and(|vendor| vendor == "Amazon EC2");
        Ok(Hardware {
            platform: platform::detect(&self.root),
            clocks: self.cpu_times()?.iter().map(|(core, _)| self.clock(core)).collect(),
            memory_bytes: self.memory()?.total,
            addresses: network::addresses()?,
            default_interface: network::default_interface(),
            instance_type: self.read("sys/class/dmi/id/product_name").ok().filter(|name| on_ec2 && name.contains('.')),
        })
    }

    fn clock(&self, core: &str) -> Option<u32> {
        let limit = self.read(&format!("sys/devices/system/cpu/cpu{core}/cpufreq/cpuinfo_max_freq"));
        match limit.unwrap_or_default().parse::<u32>() {
            Ok(khz @ 1000..) => Some(khz / 1000),
            _ => *self.cpuinfo_mhz.get_or_init(|| self.fastest_in_cpuinfo()),
        }
    }

    fn fastest_in_cpuinfo(&self) -> Option<u32> {
        let info = self.read("proc/cpuinfo").ok()?;
        let speed = |line: &str| line.strip_prefix("cpu MHz")?.split(':').nth(1)?.trim().parse::<f64>().ok();
        info.lines().filter_map(speed).map(|mhz| mhz.round() as u32).max().filter(|mhz| *mhz > 0)
    }
}
