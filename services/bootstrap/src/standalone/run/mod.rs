//! Runs `run`, which stays beside its Envoy: it relays Envoy's xDS, and keeps the token and the registration current.
//!
//! `supervise`, below, has the order of things. A `source` gives the bootstrap and the credentials: it is either `agent`
//! or `foreign`. `envoy` is the child process, and `health` answers `/readyz` and `/metrics`.

mod agent;
mod directory;
mod envoy;
mod foreign;
mod health;
mod source;

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use pillion_envoy::relay::{Credentials, Relay};
use pillion_sys::{LogArgs, UsageError, listen_address, span, stop_signal};

use super::flags::JobFlags;
use super::job::Job;
use super::{CommandError, once, retry};
use crate::output::{self, Owner};
use agent::AgentSource;
use directory::PrivateDirectory;
use envoy::{Envoy, EnvoyCommand};
use foreign::ForeignSource;
use health::Health;
use source::{Follower, Source};

/// Deregistering and logging out may each take this long. An agent that is down must not use up the time for draining.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub(crate) struct Run {
    #[command(flatten)]
    job: JobFlags,
    #[command(flatten)]
    own: RunFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Running Envoy")]
struct RunFlags {
    /// Take the bootstrap and its token from this file, which another program writes and rewrites. With no FILE, do only what `once` does
    #[arg(long, env = "PILLION_BOOTSTRAP", value_name = "FILE", num_args = 0..=1, default_missing_value = "true")]
    bootstrap: Option<PathBuf>,
    /// The Envoy to run
    #[arg(long, env = "PILLION_ENVOY_BINARY", value_name = "PROGRAM", default_value = "envoy")]
    envoy_binary: OsString,
    /// How long open connections may go on after SIGTERM
    #[arg(long, env = "PILLION_DRAIN_TIMEOUT", value_name = "DURATION", default_value = "5s", value_parser = span)]
    drain_timeout: Duration,
    /// Serve /metrics, /healthz and /readyz on this address, such as 127.0.0.1:9100
    #[arg(long, env = "PILLION_HTTP", value_name = "ADDR", value_parser = listen_address)]
    http: Option<SocketAddr>,
    #[command(flatten)]
    log: LogArgs,
    /// More arguments for Envoy
    #[arg(last = true, value_name = "ENVOY_ARGS")]
    envoy_args: Vec<OsString>,
}

/// What `run` needs whatever its source is.
struct Supervisor {
    flags: RunFlags,
    directory: PrivateDirectory,
    bootstrap: PathBuf,
    owner: Option<Owner>,
    timeout: Duration,
}

impl Run {
    /// Returns Envoy's exit code.
    pub(super) async fn run(self) -> Result<u8, CommandError> {
        let Self { own: flags, job } = self;
        // For Consul's command, `-bootstrap` is a boolean.
        let foreign = match flags.bootstrap.clone() {
            Some(word) if word == *"true" => return once::run(job).await.map(|()| 0),
            file => file.filter(|word| word != "false"),
        };
        pillion_sys::start_logging(&flags.log);
        let (directory, owner) = (PrivateDirectory::new()?, job.owner.output_owner);
        let bootstrap = job.output.clone().filter(|path| path != "-").unwrap_or_else(|| directory.bootstrap());
        let socket = directory.socket();
        let supervisor = Supervisor { flags, directory, bootstrap, owner, timeout: job.timeout };
        let Some(file) = foreign else {
            return supervisor.supervise(AgentSource::new(Job::new(job).await?, socket)?).await;
        };
        if !job.files.is_empty() || job.definition.is_some() || job.gateway.register || job.login.logs_in() {
            return Err(
                UsageError("with --bootstrap FILE, the program that writes it registers and logs in".into()).into()
            );
        }
        if job.output.is_some_and(|output| resolved(&output) == resolved(&file)) {
            return Err(UsageError("--output names the file that --bootstrap reads".into()).into());
        }
        supervisor.supervise(ForeignSource::new(file, socket)).await
    }
}

fn resolved(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.into())
}

impl Supervisor {
    async fn supervise<S: Source>(&self, mut source: S) -> Result<u8, CommandError> {
        let command = EnvoyCommand::new(&self.flags, &self.bootstrap, self.directory.admin_address())?;
        let relay = Relay::start(self.directory.listen(self.owner)?, source.credentials());
        let health = Arc::new(Health::new(relay.reports(), command.admin()));
        if let Some(address) = self.flags.http {
            let served = pillion_runtime::serve_probes(address, health::Page(health.clone())).await;
            served.map_err(|error| CommandError::Other(format!("{error:#}")))?;
        }

        let ended = self.serve(&mut source, &relay, &health, command).await;
        health.stopping();
        let deregistered = retry(LEAVE_TIMEOUT, async || source.deregister().await).await;
        let code = match ended {
            Ok(envoy) => Ok(envoy.drain_and_stop(self.flags.drain_timeout).await),
            Err(error) => Err(error),
        };
        let logged_out = retry(LEAVE_TIMEOUT, async || source.log_out().await).await;

        let undone = [("deregister", deregistered), ("log out", logged_out)];
        let failures = Vec::from_iter(undone.into_iter().filter_map(|(what, done)| Some((what, done.err()?))));
        failures.iter().for_each(|(what, error)| tracing::error!("cannot {what}: {error}"));
        code.map(|code| if code == 0 && !failures.is_empty() { 1 } else { code })
    }

    /// Starts Envoy, and returns it once it has ended or is to be stopped.
    async fn serve<S: Source>(
        &self,
        source: &mut S,
        relay: &Relay<S::Credentials>,
        health: &Health,
        command: EnvoyCommand,
    ) -> Result<Envoy, CommandError> {
        let stop = stop_signal().map_err(|error| CommandError::Other(error.to_string()))?;
        let mut follower = Follower::new(source, health);
        let bootstrap = retry(self.timeout, async || follower.refresh().await).await?;
        output::update(&self.bootstrap, bootstrap, self.owner).await?;
        let mut envoy = command.start(self.owner, relay.credentials().token().await?.as_ref())?;
        tokio::select! {
            code = envoy.wait() => {
                let advice = source.advice().filter(|_| code != 0).unwrap_or_default();
                tracing::warn!("Envoy has ended, with the code {code}{advice}");
            }
            () = stop => tracing::info!("stopping"),
            never = follower.follow(relay) => match never {},
            never = health.log_changes() => match never {},
        }
        Ok(envoy)
    }
}
