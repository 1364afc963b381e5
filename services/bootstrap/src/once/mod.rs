//! `once` and `deregister`: for init containers and stop hooks, with no NATS and no shell.

mod arguments;
mod definitions;
mod deregister;
mod flags;
mod gateway;
mod install;
mod job;
mod login;
mod register;
mod target;

use std::fmt::Display;
use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use pillion_schemas::{Fault, Reason, rules_beyond};
use pillion_sys::UsageError;
use tokio::time::Instant;

pub use arguments::parse_arguments;

#[derive(clap::Subcommand)]
#[expect(clippy::large_enum_variant, reason = "there is one, made once")]
pub(crate) enum Command {
    /// Register services and write one bootstrap, with no NATS
    #[command(
        after_help = "Flags may have one dash, as with `consul connect envoy`.\n\nExamples:\n  pillion-bootstrap once service.hcl --output envoy.json\n  pillion-bootstrap once -sidecar-for web"
    )]
    Once(flags::Once),
    /// Deregister services, with no NATS
    Deregister(deregister::Deregister),
}

enum Failure {
    UsageError(UsageError),
    /// It may pass, so it is tried again.
    Fault(Fault),
    /// Waiting would not end it, or would only wait for another program's service to go.
    Refused(Fault),
    Other(String),
}

impl From<UsageError> for Failure {
    fn from(wrong: UsageError) -> Self {
        Self::UsageError(wrong)
    }
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

fn note(text: impl Display) {
    let _ = writeln!(std::io::stderr(), "{text}");
}

fn explained(fault: &Fault) -> String {
    let rules = rules_beyond(fault.hint(), fault.policy()).map(|rule| format!("\npolicy: {rule}"));
    format!("{fault}\nhint: {}{}", fault.hint(), String::from_iter(rules))
}

impl Command {
    pub(crate) fn run(self) -> ExitCode {
        let work = async {
            match self {
                Self::Once(once) => once.run().await,
                Self::Deregister(deregister) => deregister.run().await,
            }
        };
        let executor = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let ended = executor.map_err(|error| Failure::Other(error.to_string())).and_then(|executor| {
            let ended = executor.block_on(work);
            executor.shutdown_background();
            ended
        });
        let (code, text) = match ended {
            Ok(()) => return ExitCode::SUCCESS,
            Err(Failure::UsageError(wrong)) => (2, wrong.0),
            Err(Failure::Fault(fault) | Failure::Refused(fault)) => (1, explained(&fault)),
            Err(Failure::Other(problem)) => (1, problem),
        };
        note(format_args!("error: {text}"));
        ExitCode::from(code)
    }
}

/// Tries until `patience` is used up or a signal comes. Each new failure is shown at once.
async fn persist<T>(patience: Duration, mut attempt: impl AsyncFnMut() -> Result<T, Failure>) -> Result<T, Failure> {
    // A container's first process is sent no signal that it does not catch.
    let stop = pillion_sys::stop_signal().map_err(|error| Failure::Other(error.to_string()))?;
    let (began, mut last) = (Instant::now(), None::<Fault>);
    let attempts = async {
        let mut pause = Duration::from_millis(50);
        loop {
            let fault = match attempt().await {
                Err(Failure::Fault(fault)) => fault,
                ended => return Some(ended),
            };
            let is_final = began.elapsed() + pause >= patience;
            if !is_final && last.as_ref() != Some(&fault) {
                let patience = humantime::format_duration(patience);
                note(format_args!("{}\ntrying again, for {patience} in all", explained(&fault)));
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
        () = tokio::time::sleep(patience), if !patience.is_zero() => (None, false),
    };
    done.ok_or_else(|| match last {
        Some(fault) => fault.into(),
        None if was_stopped => Failure::Other("stopped by a signal".into()),
        None => Fault::passing(Reason::ConsulUnreachable, "Consul did not answer before --timeout was over").into(),
    })?
}
