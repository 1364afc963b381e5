//! Runs `once`, which does the job one time and hands the bootstrap over.

use std::ffi::OsString;
use std::io::Write;

use pillion_sys::UsageError;

use super::flags::JobFlags;
use super::job::Job;
use super::login::TokenSession;
use super::register::Registering;
use super::{CommandError, note, retry};
use crate::output;

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub(crate) struct Once {
    #[command(flatten)]
    flags: JobFlags,
    // These three are taken so that a command line can stay as it is.
    #[arg(long, hide = true, num_args = 0..=1, require_equals = true, value_parser = ["true"])]
    bootstrap: Option<String>,
    #[arg(long, hide = true)]
    envoy_binary: Option<OsString>,
    #[arg(last = true, hide = true)]
    envoy_args: Vec<OsString>,
}

impl Once {
    pub(super) async fn run(self) -> Result<(), CommandError> {
        run(self.flags).await
    }
}

pub(super) async fn run(flags: JobFlags) -> Result<(), CommandError> {
    let job = Job::new(flags).await?;
    if job.definitions.spec.relay {
        let problem = "the resource has `relay: true`, and `once` does not stay to relay; use `run`";
        return Err(UsageError(problem.into()).into());
    }
    let owner = job.flags.owner.output_owner;
    let mut session = TokenSession::new(&job.flags.login, &job.consul, &job.definitions, owner);
    let attempt = async || {
        let (client, source) = session.client().await?;
        let done = job.run(&client, source, Registering::First).await;
        let Some(done) = session.log_out_if_denied(done).await? else { return Ok(None) };
        done.warnings.iter().for_each(|warning| note(format_args!("warning: {}: {}", warning.reason, warning.message)));
        let Some(path) = &job.flags.output else { return Ok(Some(done.bootstrap)) };
        output::update(path, done.bootstrap, owner).await?;
        job.trace(format_args!("the bootstrap is in {}", path.display()));
        Ok(None)
    };
    let ended = retry(job.flags.timeout, attempt).await.and_then(|text| {
        let printed = std::io::stdout().lock().write_all(text.unwrap_or_default().as_bytes());
        printed.map_err(|error| CommandError::Other(format!("cannot print the bootstrap: {error}")))
    });
    if ended.is_err() {
        session.log_out_if_unsaved().await;
    }
    ended
}
