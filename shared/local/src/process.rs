//! Starts child processes that cannot outlive their parent.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{LazyLock, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};

const POLL: Duration = Duration::from_millis(10);
const START_TIMEOUT: Duration = Duration::from_secs(60);
const CLEARED_PREFIXES: [&str; 8] = ["NATS_", "CONSUL_", "NOMAD_", "PILLION_", "CSI_", "AWS_", "DOCKER_", "REGISTRY_"];

/// Makes a command that inherits none of the variables that could point it at the user's real servers.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        if CLEARED_PREFIXES.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes())) {
            command.env_remove(name);
        }
    }
    command
}

/// Dropping it kills the process.
pub struct Process {
    name: String,
    child: Child,
    log: PathBuf,
}

impl Process {
    /// Starts `command`, appending its output to `<directory>/<name>.log`.
    pub fn start(name: &str, mut command: Command, directory: &Path) -> anyhow::Result<Self> {
        let log = directory.join(format!("{name}.log"));
        let file = File::options().create(true).append(true).open(&log)?;
        // The child gets its own process group, so that Ctrl-C reaches only us and the children stop in our order.
        command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file).process_group(0);
        let program = command.get_program().to_owned();
        let child = spawn_dying_with_parent(command).with_context(|| format!("cannot start {}", program.display()))?;
        Ok(Self { name: name.into(), child, log })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().ok().flatten()
    }

    pub fn signal(&mut self, signal: Signal) {
        // Once it has been waited for, its id may be another process's.
        if self.exit_status().is_none() {
            let _ = kill_process(Pid::from_child(&self.child), signal);
        }
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// Fails with the end of its log, if the process has ended.
    pub fn check(&mut self) -> anyhow::Result<()> {
        match self.exit_status() {
            Some(status) => bail!("{} ended ({status}):\n{}", self.name, last_lines(&self.log())),
            None => Ok(()),
        }
    }

    pub async fn wait_until(&mut self, mut ready: impl AsyncFnMut() -> bool) -> anyhow::Result<()> {
        let began = Instant::now();
        while !tokio::time::timeout(Duration::from_secs(10), ready()).await.unwrap_or(false) {
            self.check()?;
            if began.elapsed() > START_TIMEOUT {
                bail!("{} is not ready after {START_TIMEOUT:?}:\n{}", self.name, last_lines(&self.log()));
            }
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }

    /// Sends SIGTERM and waits. Returns `None` if the process has not ended in time; dropping it then kills it.
    pub async fn stop(&mut self) -> Option<ExitStatus> {
        self.signal(Signal::TERM);
        let began = Instant::now();
        while self.exit_status().is_none() && began.elapsed() < Duration::from_secs(10) {
            tokio::time::sleep(POLL).await;
        }
        self.exit_status()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        let _ = self.child.wait();
    }
}

pub(crate) fn last_lines(text: &str) -> String {
    let lines: Vec<_> = text.lines().filter(|line| !line.trim().is_empty()).collect();
    lines[lines.len().saturating_sub(8)..].iter().map(|line| format!("  {line}")).collect::<Vec<_>>().join("\n")
}

/// Spawns a child that gets SIGTERM when this process ends, even by SIGKILL.
pub(crate) fn spawn_dying_with_parent(mut command: Command) -> io::Result<Child> {
    type Job = (Command, mpsc::Sender<io::Result<Child>>);
    // The kernel sends the signal when the spawning *thread* ends, so that must be one that never does.
    static SPAWNER: LazyLock<mpsc::Sender<Job>> = LazyLock::new(|| {
        let (jobs, queue) = mpsc::channel::<Job>();
        std::thread::spawn(move || {
            for (mut command, reply) in queue {
                let _ = reply.send(command.spawn());
            }
        });
        jobs
    });
    pillion_sys::signal_when_orphaned(&mut command, Signal::TERM);
    let (reply, spawned) = mpsc::channel();
    SPAWNER.send((command, reply)).map_err(|_| io::Error::other("the thread that starts processes is gone"))?;
    spawned.recv().map_err(io::Error::other)?
}
