//! Registering and deregistering with no marks, and so with care for what others have registered.

use std::time::Duration;

use pillion_consul::{Consul, RegisterError};
use pillion_schemas::kinds::proxy::Registration;
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason, Warning};

use super::Failure;
use super::definitions::Definitions;
use crate::ports::{Place, check_among, sees_every_service};
use crate::wanted::{RESOURCE, Wanted};

/// Refuses to touch a registration that the service owns, or that has another `name` than the one that is expected.
pub(super) fn check_ownership(found: &Registration, name: Option<&str>) -> Result<(), Failure> {
    let (whose, hint) = match found.meta(RESOURCE) {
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
    Err(Failure::Refused(Fault::stalled(Reason::Conflict, problem).with_hint(hint)))
}

/// Fails if registering these would replace another program's service, or put a proxy on another service's port.
///
/// A service that the token may not read is not listed, and Consul itself refuses to replace that one.
pub(super) async fn check_room(consul: &Consul, all: &[Wanted]) -> Result<(), Failure> {
    for wanted in all {
        let parts = Vec::from_iter(wanted.parts().map(|(_, expected)| expected));
        let listed = consul.within(&wanted.tenancy).services_like(&parts).await?;
        for expected in parts {
            let same_id = listed.iter().find(|found| found.id == expected.id);
            same_id.map_or(Ok(()), |found| check_ownership(found, Some(&expected.name)))?;
            check_among(expected, &listed)?;
        }
    }
    Ok(())
}

/// Consul avoids a hidden service when it chooses a port, but not when the definition names one.
pub(super) async fn doubt_about_port(consul: &Consul, expected: &Registration) -> Option<Warning> {
    let port = Place::of_proxy(expected, expected.port)?.port;
    let problem = format!("it cannot be shown that port {port} is free, since the token may not read every service");
    (!sees_every_service(consul).await).then(|| Warning::new(Reason::PortConflict, problem))
}

/// `all` begins with the services of `definitions`, in their order.
pub(super) async fn register(consul: &Consul, all: &[Wanted], definitions: &Definitions) -> Result<(), Failure> {
    for (index, wanted) in all.iter().enumerate() {
        match consul.within(&wanted.tenancy).register(&wanted.marked).await {
            Err(RegisterError::Invalid(invalid)) => return Err(definitions.place(index, invalid).into()),
            registered => registered.map_err(Fault::from)?,
        }
    }
    Ok(())
}

/// Consul 1.8 gives one port to all the sidecars that it registers at the same moment, and keeps it for as long as
/// each is registered. So a sidecar that finds another service on its port is deregistered, to be registered anew.
pub(super) async fn give_up_port(consul: &Consul, sidecar: &Registration) -> Result<(), Fault> {
    consul.deregister(&sidecar.id, &sidecar.name).await?;
    // The others are doing the same.
    tokio::time::sleep(Duration::from_millis(fastrand::u64(..250))).await;
    Ok(())
}
