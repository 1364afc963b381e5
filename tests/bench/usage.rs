//! What a process has used, from `/proc`.

use pillion_local::Process;

/// A figure from one of the process's files there.
pub(crate) fn proc_figure(process: &Process, file: &str, field: &str) -> f64 {
    let text = std::fs::read_to_string(format!("/proc/{}/{file}", process.id())).unwrap();
    text.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().nth(1)?.parse().ok()).unwrap()
}

pub(crate) fn resident_mib(process: &Process) -> f64 {
    proc_figure(process, "status", "VmRSS") / 1024.0
}

/// Heap and stacks. Unlike pages of code, the kernel cannot drop these and read them back.
pub(crate) fn anonymous_mib(process: &Process) -> f64 {
    proc_figure(process, "status", "RssAnon") / 1024.0
}

pub(crate) fn peak_mib(process: &Process) -> f64 {
    proc_figure(process, "status", "VmHWM") / 1024.0
}

pub(crate) fn cpu_seconds(process: &Process) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", process.id())).unwrap();
    let ticks: f64 = stat.split(' ').skip(13).take(2).map(|field| field.parse::<f64>().unwrap()).sum();
    ticks / rustix::param::clock_ticks_per_second() as f64
}
