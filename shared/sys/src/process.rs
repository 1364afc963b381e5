//! From `main` to the exit code: logging, the executor and signals.

use std::io::IsTerminal;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::time::Duration;

use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::flags::{LogArgs, LogFormat};

/// A mistake in flags or variables, which exits with 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UsageError(pub String);

impl UsageError {
    pub fn exit_code_for(error: &anyhow::Error) -> u8 {
        if error.is::<Self>() { 2 } else { 1 }
    }
}

type Stop = std::pin::Pin<Box<dyn Future<Output = ()>>>;

/// Runs a program that logs like a service. It gets a future that ends on SIGTERM or SIGINT.
pub fn run_until_signal(log: &LogArgs, program: impl AsyncFnOnce(Stop) -> anyhow::Result<()>) -> ExitCode {
    start_logging(log);
    // The work is waiting on sockets. One thread does that with the least memory and the fewest wake-ups.
    let ended =
        tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Into::into).and_then(|executor| {
            let ended = executor.block_on(async { program(Box::pin(stop_signal()?)).await });
            executor.shutdown_timeout(Duration::from_secs(1));
            ended
        });
    let Err(error) = ended else { return ExitCode::SUCCESS };
    tracing::error!("{error:#}");
    ExitCode::from(UsageError::exit_code_for(&error))
}

/// Catches SIGTERM and SIGINT from now on. The future ends when one has come.
pub fn stop_signal() -> std::io::Result<impl Future<Output = ()> + use<>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// Has the child that `command` starts get `signal` when the thread that starts it ends, even by SIGKILL.
#[expect(unsafe_code, reason = "the signal can only be asked for between fork and exec")]
pub fn signal_when_orphaned(command: &mut Command, signal: Signal) {
    let parent = getpid();
    // SAFETY: the closure makes two system calls, and neither allocates nor takes a lock.
    unsafe {
        command.pre_exec(move || {
            set_parent_process_death_signal(Some(signal))?;
            if getppid() == Some(parent) { Ok(()) } else { Err(std::io::ErrorKind::Interrupted.into()) }
        });
    }
}

pub fn start_logging(args: &LogArgs) {
    // Libraries stay silent: their debug lines can hold headers and credentials.
    let ours = Targets::new().with_target("pillion", args.log_level);
    let lines =
        tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
    let colour = std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let lines = match args.log_format {
        LogFormat::Text => lines.with_ansi(colour).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).with_span_list(false).boxed(),
    };
    let _ = tracing_subscriber::registry().with(lines).with(ours).try_init();
}
