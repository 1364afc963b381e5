//! Reading the machine, from `/proc` and `/sys`.

mod networks;
mod platform;
mod usage;

use std::io;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use pillion_schemas::kinds::Platform;

pub(crate) use networks::HostNetwork;

#[derive(Clone, Debug)]
pub(crate) struct Machine {
    root: PathBuf,
    /// Read once: on some machines it follows the load, which would change the status at every pass.
    cpuinfo_mhz: Arc<OnceLock<Option<u32>>>,
}

pub(crate) struct Hardware {
    pub(crate) platform: Option<Platform>,
    /// Each online core's clock speed, in MHz.
    pub(crate) clocks: Vec<Option<u32>>,
    pub(crate) memory_bytes: u64,
    /// With their interfaces.
    pub(crate) addresses: Vec<(String, IpAddr)>,
    pub(crate) default_interface: Option<String>,
    /// The EC2 instance type that DMI gives. Instances on Xen, such as t2, have none there.
    pub(crate) instance_type: Option<String>,
}

impl Machine {
    pub(crate) fn new(root: PathBuf) -> Self {
        Self { root, cpuinfo_mhz: Arc::default() }
    }

    fn read(&self, path: &str) -> io::Result<String> {
        let path = self.root.join(path);
        let bytes = std::fs::read(&path)
            .map_err(|e| io::Error::new(e.kind(), format!("cannot read {}: {e}", path.display())))?;
        Ok(String::from_utf8_lossy(&bytes).trim().into())
    }

    pub(crate) fn hardware(&self) -> io::Result<Hardware> {
        let on_ec2 = self.read("sys/class/dmi/id/sys_vendor").is_ok_and(|vendor| vendor == "Amazon EC2");
        let routes = |table| std::fs::read_to_string(format!("/proc/net/{table}")).unwrap_or_default();
        Ok(Hardware {
            platform: platform::detect(&self.root),
            clocks: self.cpu_times()?.iter().map(|(core, _)| self.clock(core)).collect(),
            memory_bytes: self.memory()?.total,
            addresses: networks::addresses()?,
            default_interface: networks::default_interface(&routes("route"), &routes("ipv6_route")),
            instance_type: self.read("sys/class/dmi/id/product_name").ok().filter(|name| on_ec2 && name.contains('.')),
        })
    }

    fn clock(&self, core: &str) -> Option<u32> {
        let limit = self.read(&format!("sys/devices/system/cpu/cpu{core}/cpufreq/cpuinfo_max_freq")).ok();
        let limit = limit.and_then(|khz| khz.parse::<u32>().ok()).map(|khz| khz / 1000).filter(|mhz| *mhz > 0);
        limit.or_else(|| {
            *self.cpuinfo_mhz.get_or_init(|| {
                let info = self.read("proc/cpuinfo").ok()?;
                let speeds = info
                    .lines()
                    .filter(|line| line.starts_with("cpu MHz"))
                    .filter_map(|line| line.split(':').nth(1)?.trim().parse().ok());
                speeds.map(|mhz: f64| mhz.round() as u32).max().filter(|mhz| *mhz > 0)
            })
        })
    }
}
