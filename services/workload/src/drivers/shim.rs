//! A shim is the process that stays with one `exec` task: it keeps its output, and writes down how it ended.
//!
//! It is this same program, under another name, and it outlives the runner.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use pillion_sys::files;
use rustix::process::{Pid, WaitOptions, getpid, set_child_subreaper, setsid, wait};
use serde_json::{Value, json};

use super::{Exit, LOG_BYTES, bundle};

pub(super) const NAME: &str = "pillion-shim";
/// The shim prints one line: this one, or else why the task could not be started.
pub(super) const STARTED: &str = "started";
pub(super) const EXIT: &str = "exit.json";
pub(super) const PID: &str = "task.pid";
/// The newer log comes first.
pub(super) const LOGS: [&str; 2] = ["output.log", "output.log.1"];

/// Returns `None` unless this process was started as a shim.
pub fn run_as_shim() -> Option<ExitCode> {
    let [called, program, root, bundle, name] =
        Vec::from_iter(std::env::args_os().map(PathBuf::from)).try_into().ok()?;
    if called.as_os_str() != NAME {
        return None;
    }
    let shim = Shim { runc: program, root, bundle, name: name.to_str()?.into() };
    let outcome = shim.run();
    let _ = runc(&shim.runc, &shim.root).args(["delete", "--force", &shim.name]).output();
    let Err(error) = outcome else { return Some(ExitCode::SUCCESS) };
    tell_runner(&error.to_string().replace('\n', " "));
    Some(ExitCode::FAILURE)
}

/// The runner may be gone, so a failure to write is no error.
fn tell_runner(line: &str) {
    let _ = writeln!(io::stdout(), "{line}");
}

pub(super) fn runc(program: &Path, root: &Path) -> Command {
    let mut command = Command::new(program);
    command.arg("--root").arg(root).stdin(Stdio::null());
    command
}

struct Shim {
    runc: PathBuf,
    root: PathBuf,
    bundle: PathBuf,
    name: String,
}

impl Shim {
    fn run(&self) -> io::Result<()> {
        setsid()?;
        // As a subreaper, the shim becomes the task's parent when runc ends.
        set_child_subreaper(Some(getpid()))?;
        let (output, writer) = io::pipe()?;
        let [errors, pid_file] = ["runc.log", PID].map(|name| self.bundle.join(name));
        // A task that is not root may then open /dev/stdout.
        rustix::fs::fchmod(&writer, rustix::fs::Mode::from_raw_mode(0o666))?;
        let bundle = self.bundle.clone();
        let keeper = std::thread::spawn(move || keep_output(output, &bundle));
        File::create(&errors)?;
        let mut run = runc(&self.runc, &self.root);
        run.args(["--log-format", "json", "--log"]).arg(&errors);
        run.args(["run", "--detach", "--pid-file"]).arg(&pid_file).arg("--bundle").arg(&self.bundle).arg(&self.name);
        let status = run.stdout(writer.try_clone()?).stderr(writer).status()?;
        drop(run);
        if !status.success() {
            let log = fs::read_to_string(errors)?;
            let last: Value = serde_json::from_str(log.lines().last().unwrap_or_default()).unwrap_or_default();
            return Err(io::Error::other(last["msg"].as_str().unwrap_or("runc failed, and did not say why")));
        }
        let task = fs::read_to_string(pid_file)?.trim().parse().ok().and_then(Pid::from_raw);
        tell_runner(STARTED);
        let status = loop {
            match wait(WaitOptions::empty()) {
                Ok(Some((pid, status))) if Some(pid) == task => break status,
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
        };
        let code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal)).map(i64::from);
        let exit = Exit { code, is_out_of_memory: code != Some(0) && self.has_run_out_of_memory() };
        let _ = keeper.join();
        files::replace(&self.bundle.join(EXIT), json!(exit).to_string().as_bytes())
    }

    /// Reads the cgroup, of either version, which lasts until the container is deleted.
    fn has_run_out_of_memory(&self) -> bool {
        let cgroup = bundle::cgroup(&self.name);
        let v2 = format!("/sys/fs/cgroup{cgroup}/memory.events");
        let v1 = format!("/sys/fs/cgroup/memory{cgroup}/memory.oom_control");
        let counts_a_kill = |line: &str| line.starts_with("oom_kill ") && line != "oom_kill 0";
        [v2, v1].iter().flat_map(fs::read_to_string).any(|text| text.lines().any(counts_a_kill))
    }
}

/// What cannot be written is dropped: a full disk must not stop the task.
fn keep_output(mut output: impl Read, bundle: &Path) {
    let [newer, older] = LOGS.map(|name| bundle.join(name));
    let (mut chunk, mut file) = (vec![0; 1 << 16], None::<File>);
    while let Ok(count @ 1..) = output.read(&mut chunk) {
        if file.take_if(|file| file.metadata().is_ok_and(|facts| facts.len() >= LOG_BYTES)).is_some() {
            let _ = fs::rename(&newer, &older);
        }
        file = file.or_else(|| File::options().create(true).append(true).open(&newer).ok());
        let _ = file.as_mut().map(|file| file.write_all(&chunk[..count]));
    }
}
