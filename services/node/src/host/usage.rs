//! How much of the host is in use.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use pillion_sys::mounts::unescape;

use super::Host;

/// The figures are in bytes.
pub(crate) struct MemoryUsage {
    pub(crate) total: u64,
    pub(crate) available: u64,
    pub(crate) free: u64,
}

pub(crate) struct Disk {
    pub(crate) device: String,
    pub(crate) mount_point: String,
    pub(crate) space: rustix::fs::StatVfs,
}

/// This pairs a core's number with the seconds that it has spent in each mode.
type CoreTimes = (String, Vec<(&'static str, f64)>);

fn malformed(path: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("cannot make sense of {path}"))
}

impl Host {
    /// Only the cores that are online are listed.
    pub(crate) fn cpu_times(&self) -> io::Result<Vec<CoreTimes>> {
        const MODES: [&str; 8] = ["user", "nice", "system", "idle", "iowait", "irq", "softirq", "steal"];
        let per_second = rustix::param::clock_ticks_per_second() as f64;
        let core = |line: &str| {
            let (number, ticks) = line.strip_prefix("cpu")?.split_once(' ').filter(|(number, _)| !number.is_empty())?;
            let seconds = ticks.split_whitespace().map_while(|ticks| Some(ticks.parse::<f64>().ok()? / per_second));
            Some((number.to_owned(), MODES.into_iter().zip(seconds).collect()))
        };
        let cores: Vec<_> = self.read("proc/stat")?.lines().filter_map(core).collect();
        if cores.is_empty() { Err(malformed("/proc/stat")) } else { Ok(cores) }
    }

    pub(crate) fn memory(&self) -> io::Result<MemoryUsage> {
        let info = self.read("proc/meminfo")?;
        let bytes = |field: &str| {
            let kib = |line: &str| line.strip_prefix(field)?.split_whitespace().next()?.parse::<u64>().ok();
            info.lines().find_map(kib).map(|kib| kib.saturating_mul(1024)).ok_or_else(|| malformed("/proc/meminfo"))
        };
        Ok(MemoryUsage { total: bytes("MemTotal:")?, available: bytes("MemAvailable:")?, free: bytes("MemFree:")? })
    }

    pub(crate) fn uptime(&self) -> Option<f64> {
        self.read("proc/uptime").ok()?.split(' ').next()?.parse().ok()
    }

    pub(crate) fn disks(&self) -> io::Result<Vec<Disk>> {
        // In a container, the host's table is that of its first process.
        let table = self.read(if self.root == Path::new("/") { "proc/self/mounts" } else { "proc/1/mounts" })?;
        let disk = |(device, point): (&str, PathBuf)| {
            let space = rustix::fs::statvfs(self.root.join(point.strip_prefix("/").ok()?)).ok()?;
            Some(Disk { device: device.into(), mount_point: point.display().to_string(), space })
        };
        Ok(local_disks(&table).into_iter().filter_map(disk).collect())
    }
}

/// Lists each local device once, at its first mount point, so that bind mounts do not double a sum.
/// Network and FUSE file systems are left out: asking a dead one for its size never returns.
fn local_disks(table: &str) -> BTreeMap<&str, PathBuf> {
    let mut disks = BTreeMap::new();
    for line in table.lines() {
        if let [device, point, kind, ..] = line.split(' ').collect::<Vec<_>>()[..]
            && (device.starts_with("/dev/") || kind == "zfs")
            && !(kind.starts_with("fuse") || matches!(kind, "squashfs" | "iso9660" | "erofs"))
        {
            disks.entry(device).or_insert_with(|| unescape(point.as_bytes()));
        }
    }
    disks
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_local_disks_count_and_each_once() {
        let table = "/dev/vda / ext4 rw 0 0\nnas:/x /nas nfs4 rw 0 0\n/dev/vda /claims/a ext4 rw 0 0\n\
                     /dev/loop0 /snap/a squashfs ro 0 0\n/dev/vdb /my\\040data xfs rw 0 0\ntmpfs /run tmpfs rw 0 0";
        assert_eq!(local_disks(table), [("/dev/vda", "/".into()), ("/dev/vdb", "/my data".into())].into());
    }
}
