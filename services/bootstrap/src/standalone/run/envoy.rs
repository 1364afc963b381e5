//! Envoy as a child of a process that may be its container's first.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use futures::future::select_all;
use pillion_envoy::Admin;
use pillion_sys::{UsageError, signal_when_orphaned, stop_signal};
use rustix::process::{self, Pid, Signal, WaitOptions};
use secrecy::{ExposeSecret, SecretString};
use tokio::signal::unix::{self, SignalKind};
use tokio::time::{sleep, timeout};

use super::RunFlags;
use crate::output::Owner;
use crate::standalone::CommandError;

const FORWARDED: [Signal; 4] = [Signal::HUP, Signal::QUIT, Signal::USR1, Signal::USR2];
const SECRET_VARIABLES: [&str; 3] = ["CONSUL_HTTP_TOKEN", "CONSUL_HTTP_AUTH", "PILLION_DEFINITION"];
/// Callers go on making connections for this long after a deregistration, since Consul takes a moment to tell them.
const NOTICE: Duration = Duration::from_secs(1);
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct EnvoyCommand {
    command: Command,
    admin: Admin,
}

impl EnvoyCommand {
    /// Envoy is to write the address of its admin interface to `admin_file`, unless its arguments name another.
    pub(super) fn new(flags: &RunFlags, bootstrap: &Path, admin_file: PathBuf) -> Result<Self, UsageError> {
        let position = |flag: &str| flags.envoy_args.iter().position(|argument| argument == flag);
        let has_any = |all: &[&str]| all.iter().any(|flag| position(flag).is_some());
        if has_any(&["-c", "--config-path"]) {
            return Err(UsageError(
                "`run` gives Envoy its bootstrap; to start from a file, use --bootstrap FILE".into(),
            ));
        }
        let mut command = Command::new(&flags.envoy_binary);
        command.arg("--config-path").arg(bootstrap);
        // Otherwise two Envoys on one machine would take each other for an earlier self.
        if !has_any(&["--disable-hot-restart", "--restart-epoch", "--base-id", "--use-dynamic-base-id"]) {
            command.arg("--disable-hot-restart");
        }
        let given = position("--admin-address-path").and_then(|at| flags.envoy_args.get(at + 1)).map(PathBuf::from);
        if given.is_none() {
            command.arg("--admin-address-path").arg(&admin_file);
        }
        command.args(&flags.envoy_args);
        Ok(Self { command, admin: Admin::new(given.unwrap_or(admin_file)) })
    }

    pub(super) fn admin(&self) -> Admin {
        self.admin.clone()
    }

    /// No variable that holds the `token` is passed on.
    pub(super) fn start(self, owner: Option<Owner>, token: Option<&SecretString>) -> Result<Envoy, CommandError> {
        let Self { mut command, admin } = self;
        let has_token = |value: &OsString| token.is_some_and(|it| value.to_string_lossy().contains(it.expose_secret()));
        for (name, value) in std::env::vars_os() {
            if SECRET_VARIABLES.iter().any(|secret| name == *secret) || has_token(&value) {
                command.env_remove(name);
            }
        }
        if let Some(Owner { user, group }) = owner.filter(|owner| owner.user != process::geteuid().as_raw()) {
            command.uid(user).gid(group.unwrap_or(user));
        }
        // In a process group of its own, Envoy gets no Ctrl-C, and so can be drained first.
        command.stdin(Stdio::null()).process_group(0);
        signal_when_orphaned(&mut command, Signal::KILL);
        Envoy::spawn(&mut command, admin).map_err(|error| {
            let hint = match error.kind() {
                io::ErrorKind::NotFound => "Put Envoy on PATH, or name it with --envoy-binary",
                _ => "--envoy-binary must name an Envoy that was built for this machine, and that this user may run",
            };
            CommandError::Other(format!("cannot start {}: {error}\nhint: {hint}", command.get_program().display()))
        })
    }
}

pub(super) struct Envoy {
    id: Pid,
    code: Option<u8>,
    admin: Admin,
    /// These are SIGCHLD, and those that are forwarded.
    signals: Vec<(Signal, unix::Signal)>,
}

impl Envoy {
    fn spawn(command: &mut Command, admin: Admin) -> io::Result<Self> {
        let catch = |signal: Signal| Ok((signal, unix::signal(SignalKind::from_raw(signal.as_raw()))?));
        let signals = FORWARDED.into_iter().chain([Signal::CHILD]).map(catch).collect::<io::Result<_>>()?;
        Ok(Self { id: Pid::from_child(&command.spawn()?), code: None, admin, signals })
    }

    /// Returns the exit code as a shell gives it. Until then it forwards signals, and reaps every orphan that ends.
    pub(super) async fn wait(&mut self) -> u8 {
        loop {
            while let Ok(Some((id, status))) = process::wait(WaitOptions::NOHANG) {
                if id == self.id {
                    let code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
                    self.code = Some(code.unwrap_or(1) as u8);
                }
            }
            if let Some(code) = self.code {
                return code;
            }
            let (_, index, _) = select_all(self.signals.iter_mut().map(|(_, caught)| Box::pin(caught.recv()))).await;
            if FORWARDED.contains(&self.signals[index].0) {
                self.signal(self.signals[index].0);
            }
        }
    }

    /// It must not have been reaped, or its id may be another process's.
    fn signal(&self, signal: Signal) {
        let _ = process::kill_process(self.id, signal);
    }

    /// Waits for open connections for up to `limit`, or until another SIGTERM. Returns the exit code.
    pub(super) async fn drain_and_stop(mut self, limit: Duration) -> u8 {
        let admin = self.admin.clone();
        let drained = async {
            admin.start_draining().await?;
            sleep(NOTICE).await;
            while admin.has_open_connections().await? {
                sleep(Duration::from_millis(100)).await;
            }
            io::Result::Ok(())
        };
        tokio::select! {
            biased;
            code = self.wait() => return code,
            Ok(()) = async { stop_signal()?.await; io::Result::Ok(()) } => {}
            drained = timeout(limit, drained) => if drained.is_err() && limit > NOTICE {
                tracing::warn!("connections are still open after --drain-timeout, and are closed");
            },
        }
        self.signal(Signal::TERM);
        match timeout(EXIT_TIMEOUT, self.wait()).await {
            // An Envoy that has only just started does not catch the signal yet.
            Ok(code) if i32::from(code) == 128 + Signal::TERM.as_raw() => 0,
            Ok(code) => code,
            Err(_) => {
                tracing::warn!("Envoy does not end on SIGTERM, so it is killed");
                self.signal(Signal::KILL);
                self.wait().await
            }
        }
    }
}
