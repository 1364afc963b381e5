//! The host's metrics, read at each scrape. What cannot be read is left out, never shown as zero.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use rustix::fs::StatVfs;

use crate::host::{Host, MemoryUsage};

/// A disk metric has a name, a help text, and a way to get it from a file system's figures.
type DiskMetric = (&'static str, &'static str, fn(&StatVfs) -> u64);

const DISK_METRICS: [DiskMetric; 5] = [
    ("host_disk_size_bytes", "Size of the file system", |fs| fs.f_blocks.saturating_mul(fs.f_frsize)),
    ("host_disk_used_bytes", "Space in use", |fs| fs.f_blocks.saturating_sub(fs.f_bfree).saturating_mul(fs.f_frsize)),
    ("host_disk_available_bytes", "Space that users other than root can fill", |fs| {
        fs.f_bavail.saturating_mul(fs.f_frsize)
    }),
    ("host_disk_inodes", "Inodes of the file system", |fs| fs.f_files),
    ("host_disk_inodes_free", "Inodes not in use", |fs| fs.f_ffree),
];

impl Collector for Host {
    fn encode(&self, mut out: DescriptorEncoder<'_>) -> fmt::Result {
        if let Ok(cores) = self.cpu_times() {
            let help = "Time that each core has spent in each mode";
            let mut family = out.encode_descriptor("host_cpu_seconds", help, None, MetricType::Counter)?;
            for (core, times) in &cores {
                for (mode, seconds) in times {
                    let labels = [("cpu", core.as_str()), ("mode", mode)];
                    ConstCounter::new(*seconds).encode(family.encode_family(&labels)?)?;
                }
            }
        }

        let mut gauge = |name, help, value: f64| {
            ConstGauge::new(value).encode(out.encode_descriptor(name, help, None, MetricType::Gauge)?)
        };
        if let Ok(MemoryUsage { total, available, free }) = self.memory() {
            gauge("host_memory_total_bytes", "Memory", total as f64)?;
            gauge("host_memory_available_bytes", "Memory that can be had without swapping", available as f64)?;
            gauge("host_memory_used_bytes", "Memory that is not available", total.saturating_sub(available) as f64)?;
            gauge("host_memory_free_bytes", "Memory that holds nothing, not even a cache", free as f64)?;
        }
        if let Some(seconds) = self.uptime() {
            gauge("host_uptime_seconds", "Time since boot", seconds)?;
        }

        let disks = self.disks().unwrap_or_default();
        if disks.is_empty() {
            return Ok(());
        }
        for (name, help, value) in DISK_METRICS {
            let mut family = out.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for disk in &disks {
                let labels = [("disk", disk.device.as_str()), ("mountpoint", disk.mount_point.as_str())];
                ConstGauge::new(value(&disk.space) as f64).encode(family.encode_family(&labels)?)?;
            }
        }
        Ok(())
    }
}
