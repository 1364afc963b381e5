//! Registering and deregistering with no marks, and so with care for what others have registered.

use std::time::Duration;

use futures::future::try_join_all;
use pillion_consul::{Consul, RegisterError};
use pillion_schemas::kinds::proxy::Registration;
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason};

use super::Failure;
use super::definitions::Definitions;
use crate::link::as_proxy;
use crate::ports::{Place, check_listed};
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
pub(super) async fn check_room(consul: &Consul, all: &[Wanted]) -> Result<(), Failure> {
    let parts =
        all.iter().flat_map(|wanted| wanted.parts().map(|(_, expected)| (consul.within(&wanted.tenancy), expected)));
    let checks = parts.map(async |(consul, expected)| {
        let (found, alone) =
            futures::join!(consul.service(&expected.id, &expected.name), check_listed(&consul, expected));
        found?.map_or(Ok(()), |found| check_ownership(&found, Some(&expected.name)))?;
        Ok::<_, Failure>(alone?)
    });
    try_join_all(checks).await.map(drop)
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
/// each is registered. So a sidecar that finds another service on its port is registered anew.
pub(super) async fn with_its_own_port(
    consul: &Consul,
    wanted: &Wanted,
    mut sidecar: Registration,
) -> Result<Registration, Fault> {
    const TRIES: usize = 8;
    let mut tries = 0;
    while let Some(place) = Place::of_proxy(&sidecar, sidecar.port)
        && let Some(rival) = place.neighbours(&sidecar, &consul.services_on([place.port]).await?).pop()
    {
        tries += 1;
        if tries > TRIES {
            return Err(rival.fault(&place));
        }
        consul.deregister(&sidecar.id, &sidecar.name).await?;
        // The others are doing the same.
        tokio::time::sleep(Duration::from_millis(fastrand::u64(..250))).await;
        consul.register(&wanted.marked).await?;
        sidecar = as_proxy(&sidecar.id, consul.service(&sidecar.id, &sidecar.name).await?.as_ref())?.clone();
    }
    Ok(sidecar)
}
