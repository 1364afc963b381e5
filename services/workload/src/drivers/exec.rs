//! The `exec` driver: a program of the host's, isolated by runc.
//!
//! Each task has a [shim](super::shim), which holds a lock for as long as the task lives. So the state of a task is read
//! from its bundle, with no process id to go stale.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use pillion_schemas::kinds::workload::Driver;
use pillion_schemas::{Fault, Reason};
use pillion_sys::files;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe;
use tokio::process::Command;

use super::shim::{self, EXIT, LOGS, PID};
use super::{Instance, Ran, State, Tail, bundle, kill_inside};
use crate::group::{Group, names_in};
use crate::launch::Launch;
use crate::settings::ExecArgs;

/// It holds the launch's signature.
const LOCK: &str = "lock";
const TIMEOUT: Duration = Duration::from_secs(60);
/// The id may have gone to another process, or the shim may die and leave its task.
const TRUST_IN_A_PID: Duration = Duration::from_secs(5);

pub(super) struct Runc {
    pub(super) settings: ExecArgs,
    /// Where runc keeps its state.
    pub(super) root: PathBuf,
}

fn bundle_of(group: &Group, task: &str) -> PathBuf {
    group.task_directory(task).join("bundle")
}

fn failed(what: impl std::fmt::Display) -> Fault {
    Fault::stalled(Reason::DriverError, what.to_string())
}

fn instance(bundle: &Path) -> io::Result<Option<Instance>> {
    let lock = match File::open(bundle.join(LOCK)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        opened => opened?,
    };
    let state = match lock.try_lock_shared() {
        Err(TryLockError::WouldBlock) => State::Running(None),
        Err(TryLockError::Error(error)) => return Err(error),
        // Let go of by name: a child that is being forked just now has the descriptor too.
        Ok(()) => lock.unlock().map(|()| {
            State::Ended(
                fs::read(bundle.join(EXIT))
                    .ok()
                    .and_then(|exit| serde_json::from_slice(&exit).ok())
                    .unwrap_or_default(),
            )
        })?,
    };
    // A damaged signature matches no launch, and must not keep the task from being stopped.
    Ok(Some(Instance { driver: Driver::Exec, signature: io::read_to_string(lock).unwrap_or_default(), state }))
}

pub(super) async fn list(group: &Group) -> Result<BTreeMap<String, Instance>, Fault> {
    let owned = group.clone();
    let read = move |tasks: &Path| {
        let mut all = BTreeMap::new();
        for task in names_in(tasks)? {
            all.extend(instance(&bundle_of(&owned, &task))?.map(|found| (task, found)));
        }
        Ok(all)
    };
    files::attempt("read", &group.tasks_directory(), read).await
}

fn may_be_running(bundle: &Path) -> bool {
    instance(bundle).map_or(true, |found| found.is_some_and(|found| matches!(found.state, State::Running(_))))
}

async fn wait(group: &Group, task: &str, pause: Duration) {
    let bundle = bundle_of(group, task);
    while may_be_running(&bundle) {
        tokio::time::sleep(pause).await;
    }
}

/// Like [`wait`], for a task that may run for months. The lock still decides: the process id only says when to look.
pub(super) async fn watch(group: &Group, task: &str) {
    let bundle = bundle_of(group, task);
    while may_be_running(&bundle) {
        let _ = tokio::time::timeout(TRUST_IN_A_PID, process_end(&bundle.join(PID))).await;
        // The shim has yet to write down how it ended.
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

/// `None`, at once, if the process is gone or cannot be watched.
async fn process_end(pid_file: &Path) -> Option<()> {
    let pid = Pid::from_raw(fs::read_to_string(pid_file).ok()?.trim().parse().ok().filter(|pid| *pid > 0)?)?;
    // It is no pipe, but it is only polled, and `AsyncFd` is unsafe.
    let process = pipe::Receiver::from_owned_fd_unchecked(pidfd_open(pid, PidfdFlags::empty()).ok()?).ok()?;
    process.readable().await.ok()
}

/// `None` unless it has run under this driver, and no other has started it since.
pub(crate) fn logs(group: &Group, task: &str) -> io::Result<Option<Vec<u8>>> {
    let bundle = bundle_of(group, task);
    Ok(bundle
        .try_exists()?
        .then(|| LOGS.iter().rev().flat_map(|name| fs::read(bundle.join(name)).unwrap_or_default()).collect()))
}

/// Of either version, with the processes in them.
fn remove_cgroups(container: &str) -> io::Result<()> {
    let root = Path::new("/sys/fs/cgroup");
    for hierarchy in names_in(root)?.iter().map(|name| root.join(name)).chain([root.into()]) {
        let (cgroup, began) = (hierarchy.join(container), Instant::now());
        while let Ok(processes) = fs::read_to_string(cgroup.join("cgroup.procs")) {
            processes.lines().flat_map(str::parse).for_each(|pid| kill_inside(pid, container));
            match fs::remove_dir(&cgroup) {
                Err(_) if began.elapsed() < TIMEOUT => std::thread::sleep(Duration::from_millis(20)),
                removed => removed?,
            }
        }
    }
    Ok(())
}

impl Runc {
    fn command(&self) -> Command {
        let mut command = Command::new(&self.settings.runc);
        command.arg("--root").arg(&self.root).stdin(Stdio::null()).kill_on_drop(true);
        command
    }

    pub(super) async fn run(&self, arguments: &[&str]) -> Result<(), Fault> {
        let output = tokio::time::timeout(TIMEOUT, self.command().args(arguments).output())
            .await
            .map_err(|_| failed("runc does not end"))?;
        let output = output.map_err(|error| {
            failed(format_args!("cannot run {}: {error}", self.settings.runc.display()))
                .with_hint("Install runc, or set the runner's `--runc`")
        })?;
        if output.status.success() { Ok(()) } else { Err(failed(String::from_utf8_lossy(&output.stderr))) }
    }

    /// runc does nothing for a container whose state is damaged, so that one is ended through its cgroups.
    async fn delete(&self, name: &str) -> Result<(), Fault> {
        let (deleted, state) = (self.run(&["delete", "--force", name]).await, self.root.join(name));
        if deleted.is_ok() || !state.exists() || self.run(&["state", name]).await.is_ok() {
            return deleted;
        }
        let name = name.to_owned();
        files::attempt("remove", &state, move |state| remove_cgroups(&name).and_then(|()| fs::remove_dir_all(state)))
            .await
    }

    pub(super) async fn start(&self, group: &Group, launch: &Launch) -> Result<(), Fault> {
        let (bundle, name) = (bundle_of(group, &launch.task), group.container(&launch.task));
        // A task whose shim was killed still runs.
        self.delete(&name).await?;
        let (group, launch, more_paths) = (group.clone(), launch.clone(), self.settings.exec_path.clone());
        let prepare = move |bundle: &Path| {
            bundle::write(bundle, &group, &launch, &more_paths)?;
            files::ignore_missing(fs::remove_file(bundle.join(EXIT)))?;
            files::replace(&bundle.join(LOCK), launch.signature().as_bytes())?;
            let lock = File::open(bundle.join(LOCK))?;
            lock.lock().map(|()| lock)
        };
        // Taken here and handed over as its standard input, so that there is no moment at which the task seems to have ended.
        let lock = files::attempt("prepare", &bundle, prepare).await?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0(shim::NAME).arg(&self.settings.runc).arg(&self.root).arg(&bundle).arg(&name);
        command
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
            .stdin(lock)
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let mut shim =
            command.spawn().map_err(|error| failed(format_args!("cannot start the task's shim: {error}")))?;
        drop(command);
        let answer = async { BufReader::new(shim.stdout.take()?).lines().next_line().await.ok()? };
        match tokio::time::timeout(TIMEOUT, answer).await.ok().flatten() {
            Some(line) if line == shim::STARTED => Ok(()),
            why => {
                let _ = tokio::time::timeout(TIMEOUT, shim.wait()).await;
                Err(failed(why.as_deref().unwrap_or("the task's shim does not answer")))
            }
        }
    }

    pub(super) async fn remove(&self, group: &Group, task: &str, patience: Duration) -> Result<(), Fault> {
        let (bundle, name) = (bundle_of(group, task), group.container(task));
        if !bundle.exists() {
            return Ok(());
        }
        let ended =
            async |within| tokio::time::timeout(within, wait(group, task, Duration::from_millis(20))).await.is_ok();
        if self.run(&["kill", &name, "TERM"]).await.is_ok() {
            ended(patience).await;
        }
        self.delete(&name).await?;
        if !ended(Duration::from_secs(10)).await {
            return Err(Fault::awaited(
                Reason::DriverError,
                format!("the task `{task}` was sent SIGKILL, and has not ended"),
            ));
        }
        // Its mounts were in a namespace of its own, so there is nothing here to delete through.
        files::attempt("remove", &bundle, |bundle| fs::remove_dir_all(bundle)).await
    }

    pub(super) async fn run_inside(
        &self,
        group: &Group,
        task: &str,
        arguments: &[String],
        timeout: Duration,
    ) -> Result<Ran, Fault> {
        let (name, mut tail) = (group.container(task), Tail::default());
        let pid_file = bundle_of(group, task).join(format!("check-{:016x}.pid", fastrand::u64(..)));
        let run = async {
            let (reader, writer) = io::pipe()?;
            let mut command = self.command();
            command
                .arg("exec")
                .arg("--pid-file")
                .arg(&pid_file)
                .arg(&name)
                .args(arguments)
                .stdout(writer.try_clone()?)
                .stderr(writer);
            let (mut child, mut reader, mut chunk) =
                (command.spawn()?, pipe::Receiver::from_owned_fd(reader.into())?, [0; 1024]);
            drop(command);
            let finish = async {
                while let count @ 1.. = reader.read(&mut chunk).await? {
                    tail.push(&chunk[..count]);
                }
                child.wait().await
            };
            let ended = tokio::time::timeout(timeout, finish).await.ok().transpose()?;
            if ended.is_none() {
                kill_inside(fs::read_to_string(&pid_file).unwrap_or_default().trim().parse().unwrap_or(0), &name);
                // It reaps the command. Were it killed first, the task could not end until the host's init had.
                let _ = tokio::time::timeout(Duration::from_secs(1), child.wait()).await;
            }
            io::Result::Ok(ended.map(|status| status.code().unwrap_or(255).into()))
        };
        let code = run.await;
        let _ = fs::remove_file(pid_file);
        Ok(Ran { code: code.map_err(|error| failed(format_args!("cannot run runc: {error}")))?, output: tail })
    }
}
