//! The `pillion` command, which can also be told to SIGKILL itself between two steps.

use std::sync::atomic::{AtomicU32, Ordering};

use rustix::process::{Signal, getpid, kill_process};

static LEFT: AtomicU32 = AtomicU32::new(0);

fn main() -> std::process::ExitCode {
    if let Some(count) = std::env::var("PILLION_TEST_KILL_AT").ok().and_then(|count| count.parse().ok()) {
        LEFT.store(count, Ordering::Relaxed);
        pillion_sys::on_failpoint(|name| {
            if LEFT.fetch_sub(1, Ordering::Relaxed) == 1 {
                eprintln!("killed at: {name}");
                kill_process(getpid(), Signal::KILL).expect("a process may kill itself");
            }
        });
    }
    pillion::main()
}
