//! The commands that need no NATS and no shell: `once` and `deregister` for init containers and stop hooks, and `run`.
//!
//! Start at `job`, which is the work that `once` and `run` share.

mod arguments;
mod definitions;
mod deregister;
mod flags;
mod fuzzing;
mod gateway;
mod install;
mod job;
mod login;
mod once;
mod register;
mod run;
mod selector;
mod template;

use std::fmt::Display;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use pillion_schemas::{Fault, Reason, rules_beyond};
use pillion_sys::UsageError;
use tokio::time::Instant;

pub use arguments::parse_arguments;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Register services and write one bootstrap, with no NATS
    #[command(
        after_help = "Flags may have one dash, as with `consul connect envoy`.\n\nExamples:\n  pillion-bootstrap once service.hcl --output envoy.json\n  pillion-bootstrap once -sidecar-for web"
    )]
    Once(once::Once),
    /// Do what `once` does, then run Envoy and relay its xDS, with no secret in its bootstrap
    #[command(
        after_help = "Flags may have one dash, as with `consul connect envoy`.\n\nExamples:\n  pillion-bootstrap run service.hcl --token-file /run/secrets/web\n  pillion-bootstrap run -sidecar-for web -- -l debug\n  pillion-bootstrap run --bootstrap /secrets/envoy_bootstrap.json"
    )]
    Run(run::Run),
    /// Deregister services, with no NATS
    Deregister(deregister::Deregister),
    /// Copy this program into a directory, for another container to run
    #[command(after_help = "Example:\n  pillion-bootstrap install /shared")]
    Install {
        #[arg(value_name = "DIR")]
        directory: PathBuf,
    },
}

enum CommandError {
    Usage(UsageError),
    /// The fault may pass, so the attempt is made again.
    Fault(Fault),
    /// Waiting would not end the fault, or would only wait for another program's service to go.
    Refused(Fault),
    Other(String),
}

impl From<UsageError> for CommandError {
    fn from(error: UsageError) -> Self {
        Self::Usage(error)
    }
}

impl From<Fault> for CommandError {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

impl Display for CommandError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Usage(UsageError(problem)) | Self::Other(problem) => f.write_str(problem),
            Self::Fault(fault) | Self::Refused(fault) => f.write_str(&with_hint(fault)),
        }
    }
}

fn note(text: impl Display) {
    let _ = writeln!(std::io::stderr(), "{text}");
}

fn with_hint(fault: &Fault) -> String {
    let rules = rules_beyond(fault.hint(), fault.policy()).map(|rule| format!("\npolicy: {rule}"));
    format!("{fault}\nhint: {}{}", fault.hint(), String::from_iter(rules))
}

impl Command {
    pub(crate) fn run(self) -> ExitCode {
        let work = async {
            match self {
                Self::Once(once) => once.run().await.map(|()| 0),
                Self::Run(run) => run.run().await,
                Self::Deregister(deregister) => deregister.run().await.map(|()| 0),
                Self::Install { directory } => install::into(&directory).await.map(|()| 0),
            }
        };
        let executor = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let ended = executor.map_err(|error| CommandError::Other(error.to_string())).and_then(|executor| {
            let ended = executor.block_on(work);
            executor.shutdown_background();
            ended
        });
        ExitCode::from(ended.unwrap_or_else(|error| {
            note(format_args!("error: {error}"));
            if matches!(error, CommandError::Usage(_)) { 2 } else { 1 }
        }))
    }
}

/// Tries until `timeout` is used up or a signal comes. Each new failure is shown at once.
async fn retry<T>(
    timeout: Duration,
    mut attempt: impl AsyncFnMut() -> Result<T, CommandError>,
) -> Result<T, CommandError> {
    // A container's first process is sent no signal that it does not catch.
    let stop = pillion_sys::stop_signal().map_err(|error| CommandError::Other(error.to_string()))?;
    let (began, mut last) = (Instant::now(), None::<Fault>);
    let attempts = async {
        let mut pause = Duration::from_millis(50);
        loop {
            let fault = match attempt().await {
                Err(CommandError::Fault(fault)) => fault,
                ended => return Some(ended),
            };
            let is_final = began.elapsed() + pause >= timeout;
            if !is_final && last.as_ref() != Some(&fault) {
                let timeout = humantime::format_duration(timeout);
                note(format_args!("{}\ntrying again, for {timeout} in all", with_hint(&fault)));
            }
            last = Some(fault);
            if is_final {
                return None;
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_secs(2));
        }
    };
    let (done, was_stopped) = tokio::select! {
        done = attempts => (done, false),
        () = stop => (None, true),
        () = tokio::time::sleep(timeout), if !timeout.is_zero() => (None, false),
    };
    match (done, last) {
        (Some(ended), _) => ended,
        (None, Some(fault)) => Err(fault.into()),
        (None, None) if was_stopped => Err(CommandError::Other("stopped by a signal".into())),
        _ => Err(Fault::passing(Reason::ConsulUnreachable, "Consul did not answer before --timeout was over").into()),
    }
}
