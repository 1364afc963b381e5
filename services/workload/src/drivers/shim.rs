//! The process that stays with one `exec` task: it keeps its output, and writes down how it ended.
//!
//! It is this same program, under another name, and it outlives the runner.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use pillion_sys::files;
use rustix::process::{Pid, WaitOptions, getpid, set_child_subreaper, setsid, wait};

use super::{Exit, LOG_BYTES, bundle};

pub(super) const NAME: &str = "pillion-shim";
/// Its one line of output, unless that is why the task could not be started.
pub(super) const STARTED: &str = "started";
pub(super) const EXIT: &str = "exit.json";
pub(super) const PID: &str = "task.pid";
/// The newer first.
pub(super) const LOGS: [&str; 2] = ["output.log", "output.log.1"];

/// `None` unless this process was started as a shim.
pub fn run_as_shim() -> Option<ExitCode> {
    let arguments: [OsString; 5] = Vec::from_iter(std::env::args_os()).try_into().ok()?;
    let [called, runc, root, bundle, name] = arguments;
    let shim = Shim { runc, root, bundle: bundle.into(), name: name.into_string().ok().filter(|_| called == NAME)? };
    let attended = shim.attend();
    let _ = shim.runc().args(["delete", "--force", &shim.name]).output();
    Some(
        attended
            .map_or_else(|error| say(&error.to_string().replace('\n', " "), ExitCode::FAILURE), |()| ExitCode::SUCCESS),
    )
}

/// The runner may be gone.
fn say<T>(line: &str, then: T) -> T {
    let _ = writeln!(io::stdout(), "{line}");
    then
}

struct Shim {
    runc: OsString,
    root: OsString,
    bundle: PathBuf,
    name: String,
}

impl Shim {
    fn runc(&self) -> Command {
        let mut command = Command::new(&self.runc);
        command.arg("--root").arg(&self.root).stdin(Stdio::null());
        command
    }

    fn attend(&self) -> io::Result<()> {
        setsid()?;
        // So that the task becomes our child when runc ends.
        set_child_subreaper(Some(getpid()))?;
        let ((output, writer), [errors, pid_file]) =
            (io::pipe()?, ["runc.log", PID].map(|name| self.bundle.join(name)));
        // A task that is not root may then open /dev/stdout.
        rustix::fs::fchmod(&writer, rustix::fs::Mode::from_raw_mode(0o666))?;
        let bundle = self.bundle.clone();
        let keeper = std::thread::spawn(move || keep_output(output, &bundle));
        File::create(&errors)?;
        let mut run = self.runc();
        run.args(["--log-format", "json", "--log"])
            .arg(&errors)
            .args(["run", "--detach", "--pid-file"])
            .arg(&pid_file)
            .arg("--bundle")
            .arg(&self.bundle);
        let status = run.arg(&self.name).stdout(writer.try_clone()?).stderr(writer).status()?;
        drop(run);
        if !status.success() {
            let last = fs::read_to_string(errors)?
                .lines()
                .last()
                .and_then(|line| serde_json::from_str::<serde_json::Value>(line).ok());
            return Err(io::Error::other(
                last.as_ref().and_then(|last| last["msg"].as_str()).unwrap_or("runc failed, and did not say why"),
            ));
        }
        let task = say(STARTED, fs::read_to_string(pid_file)?.trim().parse().ok().and_then(Pid::from_raw));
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
        files::replace(&self.bundle.join(EXIT), serde_json::json!(exit).to_string().as_bytes())
    }

    /// From the cgroup, of either version, which lasts until the container is deleted.
    fn has_run_out_of_memory(&self) -> bool {
        let cgroup = bundle::cgroup(&self.name);
        let files = [
            format!("/sys/fs/cgroup{cgroup}/memory.events"),
            format!("/sys/fs/cgroup/memory{cgroup}/memory.oom_control"),
        ];
        files
            .iter()
            .flat_map(fs::read_to_string)
            .any(|text| text.lines().any(|line| line.starts_with("oom_kill ") && line != "oom_kill 0"))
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
