//! How Envoy reaches the agent: the TLS that it needs, and the version of xDS.

use std::time::SystemTime;

use pillion_consul::Consul;
use pillion_envoy::XdsConnection;
use pillion_schemas::kinds::proxy::Registration;
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason, Warning};

pub(crate) fn as_proxy<'a>(id: &str, found: Option<&'a Registration>) -> Result<&'a Registration, Fault> {
    match found {
        Some(found) if found.proxy.is_some() => Ok(found),
        Some(_) => Err(Fault::stalled(
            Reason::NotAProxy,
            format!("the service {} is neither a proxy nor a gateway", quote(id)),
        )),
        None => Err(Fault::awaited(
            Reason::ProxyNotRegistered,
            format!("the agent has no service with the id {}", quote(id)),
        )),
    }
}

/// What will expire soon, of the token and of the certificates on both ports.
pub(crate) async fn warnings(consul: &Consul, link: &XdsConnection) -> Vec<Warning> {
    let now = SystemTime::now().into();
    let mut all = Vec::new();
    if let Ok(Some(_)) = consul.token().await
        && let Ok(Some(facts)) = consul.token_facts().await
    {
        all.extend(facts.warning(now));
    }
    for warning in consul.certificates().iter().chain(&link.certificates).filter_map(|found| found.warning(now)) {
        if !all.contains(&warning) {
            all.push(warning);
        }
    }
    all
}
