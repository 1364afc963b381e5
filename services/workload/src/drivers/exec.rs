//! The `exec` driver runs a program of the host's, isolated by runc.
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

use super::shim::{self, EXIT, PID};
use super::{Instance, Script, ScriptOutput, State, bundle, kill_inside};
use crate::faults::driver_error;
use crate::group::{Group, names_in};
use crate::settings::ExecArgs;
use crate::task::Launch;

/// The lock file holds the launch's signature.
const LOCK: &str = "lock";
const TIMEOUT: Duration = Duration::from_secs(60);
/// A process id is trusted only for this long, since it may have gone to another process, or the shim may have died.
const PID_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct ExecDriver {
    pub(super) settings: ExecArgs,
    /// runc keeps its state here.
    pub(super) root: PathBuf,
}

pub(super) fn bundle_of(group: &Group, task: &str) -> PathBuf {
    group.task_directory(task).join("bundle")
}

fn instance(bundle: &Path) -> io::Result<Option<Instance>> {
    let lock = match File::open(bundle.join(LOCK)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        opened => opened?,
    };
    let state = match lock.try_lock_shared() {
        Err(TryLockError::WouldBlock) => State::Running(None),
        Err(TryLockError::Error(error)) => return Err(error),
        Ok(()) => {
            // Closing the file is not enough: a process that is being forked just now has the descriptor too.
            lock.unlock()?;
            let exit = fs::read(bundle.join(EXIT)).unwrap_or_default();
            State::Ended(serde_json::from_slice(&exit).unwrap_or_default())
        }
    };
    // A damaged signature matches no launch, and must not keep the task from being stopped.
    Ok(Some(Instance { driver: Driver::Exec, signature: io::read_to_string(lock).unwrap_or_default(), state }))
}

pub(super) async fn list(group: &Group) -> Result<BTreeMap<String, Instance>, Fault> {
    let mut all = BTreeMap::new();
    for task in group.tasks_on_disk().await? {
        let found = files::attempt("read", &bundle_of(group, &task), instance).await?;
        all.extend(found.map(|found| (task, found)));
    }
    Ok(all)
}

fn may_be_running(bundle: &Path) -> bool {
    instance(bundle).map_or(true, |found| found.is_some_and(|found| matches!(found.state, State::Running(_))))
}

/// Returns whether the task has ended within `limit`.
async fn ends_within(bundle: &Path, limit: Duration) -> bool {
    let poll = async {
        while may_be_running(bundle) {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(limit, poll).await.is_ok()
}

/// Waits for a task that may run for months. The lock still decides: the process id only says when to look.
pub(super) async fn watch(group: &Group, task: &str) {
    let bundle = bundle_of(group, task);
    while may_be_running(&bundle) {
        let _ = tokio::time::timeout(PID_TIMEOUT, process_end(&bundle.join(PID))).await;
        // The shim has yet to write down how it ended.
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

/// Returns `None` at once if the process is gone or cannot be watched.
async fn process_end(pid_file: &Path) -> Option<()> {
    let pid = Pid::from_raw(fs::read_to_string(pid_file).ok()?.trim().parse().ok().filter(|pid| *pid > 0)?)?;
    // A pidfd is no pipe, but it is only polled, and `AsyncFd` is unsafe.
    let process = pipe::Receiver::from_owned_fd_unchecked(pidfd_open(pid, PidfdFlags::empty()).ok()?).ok()?;
    process.readable().await.ok()
}

/// Removes a container's cgroups, of either version, and kills the processes in them.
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

impl ExecDriver {
    fn command(&self) -> Command {
        let mut command = Command::from(shim::runc(&self.settings.runc, &self.root));
        command.kill_on_drop(true);
        command
    }

    pub(super) async fn run(&self, arguments: &[&str]) -> Result<(), Fault> {
        let output = tokio::time::timeout(TIMEOUT, self.command().args(arguments).output()).await;
        let output = output.map_err(|_| driver_error("runc does not end"))?;
        let output = output.map_err(|error| {
            driver_error(format!("cannot run {}: {error}", self.settings.runc.display()))
                .with_hint("Install runc, or set the runner's `--runc`")
        })?;
        if output.status.success() { Ok(()) } else { Err(driver_error(String::from_utf8_lossy(&output.stderr))) }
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
        // The lock is taken here and handed over as the shim's standard input, so that the task never seems to have ended.
        let lock = files::attempt("prepare", &bundle, prepare).await?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0(shim::NAME).arg(&self.settings.runc).arg(&self.root).arg(&bundle).arg(&name);
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.stdin(lock).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut shim =
            command.spawn().map_err(|error| driver_error(format!("cannot start the task's shim: {error}")))?;
        drop(command);
        let answer = async { BufReader::new(shim.stdout.take()?).lines().next_line().await.ok()? };
        match tokio::time::timeout(TIMEOUT, answer).await.ok().flatten() {
            Some(line) if line == shim::STARTED => Ok(()),
            why => {
                let _ = tokio::time::timeout(TIMEOUT, shim.wait()).await;
                Err(driver_error(why.as_deref().unwrap_or("the task's shim does not answer")))
            }
        }
    }

    pub(super) async fn remove(&self, group: &Group, task: &str, grace: Duration) -> Result<(), Fault> {
        let (bundle, name) = (bundle_of(group, task), group.container(task));
        if !bundle.exists() {
            return Ok(());
        }
        if self.run(&["kill", &name, "TERM"]).await.is_ok() {
            ends_within(&bundle, grace).await;
        }
        self.delete(&name).await?;
        if !ends_within(&bundle, Duration::from_secs(10)).await {
            let message = format!("the task `{task}` was sent SIGKILL, and has not ended");
            return Err(Fault::awaited(Reason::DriverError, message));
        }
        // The task's mounts were in a namespace of its own, so there is nothing here to delete through.
        files::attempt("remove", &bundle, |bundle| fs::remove_dir_all(bundle)).await
    }

    pub(super) async fn run_script(&self, group: &Group, script: &Script) -> Result<ScriptOutput, Fault> {
        let (name, mut output) = (group.container(&script.task), ScriptOutput::default());
        let pid_file = bundle_of(group, &script.task).join(format!("check-{:016x}.pid", fastrand::u64(..)));
        let run = async {
            let (reader, writer) = io::pipe()?;
            let mut command = self.command();
            command.args(["exec", "--pid-file"]).arg(&pid_file).arg(&name).args(&script.words);
            let mut runc = command.stdout(writer.try_clone()?).stderr(writer).spawn()?;
            let (mut reader, mut chunk) = (pipe::Receiver::from_owned_fd(reader.into())?, [0; 1024]);
            drop(command);
            let finish = async {
                while let count @ 1.. = reader.read(&mut chunk).await? {
                    output.push(&chunk[..count]);
                }
                runc.wait().await
            };
            let ended = tokio::time::timeout(script.timeout, finish).await.ok().transpose()?;
            if ended.is_none() {
                kill_inside(fs::read_to_string(&pid_file).unwrap_or_default().trim().parse().unwrap_or(0), &name);
                // runc reaps the command. Were it killed first, the task could not end until the host's init had.
                let _ = tokio::time::timeout(Duration::from_secs(1), runc.wait()).await;
            }
            io::Result::Ok(ended.map(|status| status.code().unwrap_or(255).into()))
        };
        let code = run.await;
        let _ = fs::remove_file(pid_file);
        output.code = code.map_err(|error| driver_error(format!("cannot run runc: {error}")))?;
        Ok(output)
    }
}
