//! Services as the Consul agent holds them, and as they should be. The service and the one-shot commands share this.
//!
//! An *identity* is a service's id with any namespace and partition. Maps of registrations are keyed by it.

pub(crate) mod desired;
pub(crate) mod drift;

use std::time::Duration;

use pillion_consul::Consul;
use pillion_schemas::kinds::proxy::Registration;
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason};

/// Fails unless what the agent holds under `id` is a proxy or a gateway.
pub(crate) fn require_proxy<'a>(id: &str, found: Option<&'a Registration>) -> Result<&'a Registration, Fault> {
    let Some(found) = found else {
        let problem = format!("the agent has no service with the id {}", quote(id));
        return Err(Fault::awaited(Reason::ProxyNotRegistered, problem));
    };
    if found.proxy.is_none() {
        let problem = format!("the service {} is neither a proxy nor a gateway", quote(id));
        return Err(Fault::stalled(Reason::NotAProxy, problem));
    }
    Ok(found)
}

/// Returns once a deregistered proxy has stayed away. If it comes back, and `is_ours`, it is removed again.
pub(crate) async fn confirm_removed(
    consul: &Consul,
    id: &str,
    name: &str,
    is_ours: impl Fn(&Registration) -> bool,
) -> Result<(), Fault> {
    let mut times_absent = 0;
    for _ in 0..20 {
        match consul.service(id, name).await? {
            Some(found) if !is_ours(&found) => return Ok(()),
            None if times_absent == 3 => return Ok(()),
            None if times_absent > 0 => times_absent += 1,
            // An absent one is deregistered too: with no ACLs, that queues behind a registration that awaits the lock.
            found => {
                consul.deregister(id, name).await?;
                times_absent = u8::from(found.is_none());
            }
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    Err(Fault::awaited(Reason::NotConverging, format!("{} is registered again each time it is removed", quote(id))))
}

/// Tells whether Consul has turned the token away, as unknown or as too weak.
pub(crate) fn is_refusal(fault: &Fault) -> bool {
    fault.is_denial() || fault.reason == Reason::TokenNotFound
}
