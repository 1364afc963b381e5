//! Makes and inspects a network namespace.

use std::fs::{self, File};
use std::io;
use std::net::Ipv4Addr;
use std::path::Path;

use nix::sched::{CloneFlags, setns, unshare};
use rustix::mount::mount_bind;

/// Mounts the namespace of the process `pid`, or else a new one, on `path`, so that it outlives the runner.
pub(crate) fn pin(pid: Option<i64>, path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    File::create(path)?;
    match pid {
        Some(pid) => Ok(mount_bind(format!("/proc/{pid}/ns/net"), path)?),
        None => on_own_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET)?;
            Ok(mount_bind("/proc/thread-self/ns/net", path)?)
        }),
    }
}

pub(crate) fn address_in(namespace: &Path) -> io::Result<Option<Ipv4Addr>> {
    let routes = on_own_thread(|| {
        setns(File::open(namespace)?, CloneFlags::CLONE_NEWNET)?;
        fs::read_to_string("/proc/thread-self/net/fib_trie")
    })?;
    let own = routes.lines().zip(routes.lines().skip(1)).filter(|(_, kind)| kind.trim() == "/32 host LOCAL");
    Ok(own.filter_map(|(line, _)| line.rsplit(' ').next()?.parse::<Ipv4Addr>().ok()).find(|ip| !ip.is_loopback()))
}

/// A thread that has entered another namespace stays there, so it must not be one of a pool.
fn on_own_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    let joined = std::thread::scope(|scope| scope.spawn(work).join());
    joined.unwrap_or_else(|_| Err(io::Error::other("the thread has failed")))
}
