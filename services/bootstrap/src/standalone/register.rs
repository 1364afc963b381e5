//! Registers services that no `proxy` resource owns, and therefore checks first what others have registered.

use std::time::Duration;

use pillion_consul::{Consul, RegisterError};
use pillion_schemas::kinds::proxy::Registration;
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason, Warning};
use serde_json::json;

use super::CommandError;
use super::definitions::Definitions;
use crate::ports::{ServiceAddress, check_port, sees_every_service};
use crate::registration::desired::{DesiredService, RESOURCE_MARK};

/// This key of a service's `Meta` tells which process of `run` has registered it.
pub(super) const RUN_MARK: &str = "pillion-run";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Registering {
    /// An earlier registration is replaced, with all its checks.
    First,
    /// This is for a new token, or an agent that has forgotten. It ends no maintenance, and takes back no service
    /// that another program has registered since.
    Again,
    /// This is as `Again`, for a token that has lacked a right. Consul goes on serving what it saw for a while.
    AfterDenial,
}

/// Tells whether the agent holds the service as this process of `run` has registered it, or `None` if it holds none.
pub(super) async fn is_still_ours(consul: &Consul, desired: &DesiredService) -> Result<Option<bool>, Fault> {
    let DesiredService { definition, tenancy, .. } = desired;
    let found = consul.within(tenancy).service(definition.id(), definition.name()).await?;
    Ok(found.map(|found| found.meta(RUN_MARK) == definition.meta.get(RUN_MARK).map(String::as_str)))
}

/// Refuses to touch a registration that a `proxy` resource owns, or that has another `name` than the expected one.
pub(super) fn check_ownership(found: &Registration, name: Option<&str>) -> Result<(), CommandError> {
    let (whose, hint) = match found.meta(RESOURCE_MARK) {
        Some(resource) => (
            format!("belongs to the proxy {}", quote(resource)),
            "Change or delete that resource, or choose another `id`",
        ),
        None if name.is_some_and(|name| name != found.name) => (
            format!("is registered for another service, {}", quote(&found.name)),
            "Choose another `id`. If that service is left over, remove it with `pillion-bootstrap deregister --id ID`",
        ),
        None => return Ok(()),
    };
    let problem = format!("the service id {} {whose}", quote(&found.id));
    Err(CommandError::Refused(Fault::stalled(Reason::Conflict, problem).with_hint(hint)))
}

/// Fails if registering these would replace another program's service, or put a proxy on another service's port.
///
/// A service that the token may not read is not listed, and Consul itself refuses to replace that one.
pub(super) async fn check_conflicts(consul: &Consul, all: &[DesiredService]) -> Result<(), CommandError> {
    for desired in all {
        let listed = consul.within(&desired.tenancy).services_like(&Vec::from_iter(&desired.expected)).await?;
        for expected in &desired.expected {
            if let Some(found) = listed.iter().find(|found| found.id == expected.id) {
                check_ownership(found, Some(&expected.name))?;
            }
            check_port(expected, &listed)?;
        }
    }
    Ok(())
}

/// Consul avoids a hidden service when it chooses a port, but not when the definition names one.
pub(super) async fn unverified_port_warning(consul: &Consul, expected: &Registration) -> Option<Warning> {
    let port = ServiceAddress::of_proxy(expected, expected.port)?.port;
    let problem = format!("it cannot be shown that port {port} is free, since the token may not read every service");
    (!sees_every_service(consul).await).then(|| Warning::new(Reason::PortConflict, problem))
}

/// Registers `all`, which must begin with the services of `definitions` in their order, so that errors name a line.
pub(super) async fn register(
    consul: &Consul,
    all: &[DesiredService],
    definitions: &Definitions,
    registering: Registering,
) -> Result<(), CommandError> {
    for (index, desired) in all.iter().enumerate() {
        let DesiredService { definition, tenancy, .. } = desired;
        if registering != Registering::First {
            if is_still_ours(consul, desired).await? != Some(false) {
                consul.within(tenancy).amend(definition.name(), &json!(definition.body())).await?;
            }
            continue;
        }
        match consul.within(tenancy).register(definition).await {
            Err(RegisterError::Invalid(invalid)) => return Err(definitions.locate(index, invalid).into()),
            registered => registered.map_err(Fault::from)?,
        }
    }
    Ok(())
}

/// Consul 1.8 gives one port to all the sidecars that it registers at the same moment, and keeps it for as long as
/// each is registered. So a sidecar that finds another service on its port is deregistered, to be registered anew.
pub(super) async fn give_up_port(consul: &Consul, sidecar: &Registration) -> Result<(), Fault> {
    consul.deregister(&sidecar.id, &sidecar.name).await?;
    // The other sidecars on that port are doing the same, so each waits for a random time.
    tokio::time::sleep(Duration::from_millis(fastrand::u64(..250))).await;
    Ok(())
}
