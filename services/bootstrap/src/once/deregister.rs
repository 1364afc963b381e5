//! `deregister`: the stop hook.

use std::path::PathBuf;
use std::time::Duration;

use pillion_consul::{Consul, ConsulArgs};
use pillion_runtime::WrongCall;
use pillion_schemas::Reason;
use pillion_schemas::kinds::ConsulName;

use super::definitions::Definitions;
use super::login::{LoginArgs, Session};
use super::{Failure, persist};

#[derive(clap::Args)]
#[command(args_override_self = true)]
#[command(after_help = "Examples:
  pillion-bootstrap deregister service.hcl
  pillion-bootstrap deregister --id web")]
pub(crate) struct Deregister {
    /// The files that `once` registered
    #[arg(value_name = "FILE", required_unless_present_any = ["id", "definition"])]
    files: Vec<PathBuf>,
    /// What a FILE would hold, for a container with no shell to write one
    #[arg(long, env = "PILLION_DEFINITION", value_name = "TEXT", hide_env_values = true)]
    definition: Option<String>,
    /// Or a service's id; it can be repeated. A sidecar goes with its service
    #[arg(long, env = "PILLION_SERVICE_ID", value_name = "ID")]
    id: Vec<ConsulName>,
    /// How long to go on trying; 0 tries once
    #[arg(long, env = "PILLION_TIMEOUT", value_name = "DURATION", default_value = "20s", value_parser = pillion_runtime::span)]
    timeout: Duration,
    #[command(flatten)]
    login: LoginArgs,
    #[command(flatten)]
    consul: ConsulArgs,
}

impl Deregister {
    pub(super) async fn run(self) -> Result<(), Failure> {
        let consul = Consul::new(&self.consul).map_err(WrongCall)?;
        let definitions = Definitions::load(&self.files, self.definition.as_deref())?;
        let named = self.id.iter().map(|id| (id.to_string(), id.to_string()));
        let all: Vec<_> =
            definitions.spec.services.iter().filter_map(|service| service.names().next()).chain(named).collect();
        let mut session = Session::new(&self.login, &consul, &definitions, None);
        let attempt = async || {
            let client = session.client().await?;
            for (id, name) in &all {
                match client.deregister(id, name).await {
                    // An earlier run has logged out. With no token, the agent still says that an id is unknown.
                    Err(fault) if fault.reason == Reason::TokenNotFound && is_gone(&consul, id, name).await => {}
                    done => session.learn_from(done).await?,
                }
            }
            session.log_out().await
        };
        let ended = persist(self.timeout, attempt).await;
        if ended.is_err() {
            session.abandon().await;
        }
        ended
    }
}

async fn is_gone(consul: &Consul, id: &str, name: &str) -> bool {
    matches!(consul.with_token(None).service(id, name).await, Ok(None))
}
