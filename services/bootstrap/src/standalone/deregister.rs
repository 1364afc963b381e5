//! Runs `deregister`, which is the stop hook that undoes `once`.

use std::path::PathBuf;
use std::time::Duration;

use pillion_consul::{Consul, ConsulArgs, TenancyArgs};
use pillion_schemas::kinds::ConsulName;
use pillion_schemas::kinds::proxy::Registration;
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason};
use pillion_sys::UsageError;

use super::definitions::Definitions;
use super::login::{LoginArgs, TokenSession};
use super::register::check_ownership;
use super::{CommandError, retry};
use crate::registration::confirm_removed;
use crate::registration::desired::{RESOURCE_MARK, tenancy_of};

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
    #[arg(long, env = "PILLION_TIMEOUT", value_name = "DURATION", default_value = "20s", value_parser = pillion_sys::span)]
    timeout: Duration,
    /// Only list what would be deregistered
    #[arg(long, env = "PILLION_DRY_RUN", value_parser = pillion_sys::boolean)]
    dry_run: bool,
    #[command(flatten)]
    login: LoginArgs,
    #[command(flatten)]
    consul: ConsulArgs,
    #[command(flatten)]
    tenancy: TenancyArgs,
}

impl Deregister {
    pub(super) async fn run(self) -> Result<(), CommandError> {
        let consul = Consul::new(&self.consul).map_err(UsageError)?;
        let definitions = Definitions::load(&self.files, self.definition.as_deref())?;
        let consul = consul.within(&definitions.spec.tenancy().or(&self.tenancy.tenancy()));
        let mut all = Vec::new();
        for service in &definitions.spec.services {
            let tenancy = tenancy_of(service, &definitions.spec, consul.tenancy());
            all.push((tenancy, service.id(), service.name.as_ref().map(ConsulName::as_str)));
        }
        all.extend(self.id.iter().map(|id| (consul.tenancy().clone(), id.as_str(), None)));
        let mut session = TokenSession::new(&self.login, &consul, &definitions, None);
        let attempt = async || {
            let (client, _) = session.client().await?;
            // A service that is refused must not keep the others in the catalog, or the login alive.
            let mut refusal = Ok(());
            for (tenancy, id, name) in &all {
                match deregister(&client.within(tenancy), id, *name, self.dry_run).await {
                    Err(refused @ CommandError::Refused(_)) => refusal = Err(refused),
                    done => session.log_out_if_denied(done).await?,
                }
            }
            if !self.dry_run {
                session.log_out().await?;
            }
            refusal
        };
        let ended = retry(self.timeout, attempt).await;
        if ended.is_err() || self.dry_run {
            session.log_out_if_unsaved().await;
        }
        ended
    }
}

/// Deregisters a service and its sidecar. `known_name` is `None` if only the id was given.
pub(super) async fn deregister(
    consul: &Consul,
    id: &str,
    known_name: Option<&str>,
    is_dry_run: bool,
) -> Result<(), CommandError> {
    let name = known_name.unwrap_or(id);
    let found = match consul.service(id, name).await {
        // An earlier run has logged out. With no token, the agent still says that an id is unknown.
        Err(fault) if fault.reason == Reason::TokenNotFound => match consul.with_token(None).service(id, name).await {
            Ok(None) => return Ok(()),
            _ => return Err(fault.into()),
        },
        found => found?,
    };
    if let Some(found) = &found {
        check_ownership(found, known_name)?;
    }
    let sidecar_id = format!("{id}-sidecar-proxy");
    let is_its_sidecar = |other: &Registration| {
        let behind = other.proxy.as_ref().map(|proxy| proxy.destination_service_id.as_str());
        other.meta(RESOURCE_MARK).is_none()
            && behind == Some(id)
            && known_name.is_none_or(|name| name == other.service())
    };
    let sidecar = unless_denied(consul.service(&sidecar_id, name).await)?.filter(is_its_sidecar);
    if is_dry_run {
        sidecar.iter().chain(&found).for_each(|service| println!("would deregister {}", quote(&service.id)));
        return Ok(());
    }
    // The sidecar goes first: should the agent bring it back, its service's removal comes later and takes it along.
    // A token with no right to it still removes it in that way.
    if let Some(sidecar) = &sidecar {
        unless_denied(consul.deregister(&sidecar_id, &sidecar.name).await)?;
    }
    if let Some(found) = &found {
        consul.deregister(id, &found.name).await?;
    }
    // What is not there may be what an earlier try has only just removed.
    if found.as_ref().is_none_or(|found| !found.kind.is_empty()) {
        confirm_removed(consul, id, name, |other| check_ownership(other, known_name).is_ok()).await?;
    }
    if sidecar.is_some() || found.is_none() {
        unless_denied(confirm_removed(consul, &sidecar_id, name, is_its_sidecar).await)?;
    }
    Ok(())
}

fn unless_denied<T: Default>(answer: Result<T, Fault>) -> Result<T, Fault> {
    answer.or_else(|fault| if fault.is_denial() { Ok(T::default()) } else { Err(fault) })
}
