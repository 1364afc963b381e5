//! Warns of what stops requests although the proxy is as it should be: failing checks, and upstreams that are down or
//! denied. None of it keeps a proxy from being `ready`, since its spec may not be what has to change.

use std::time::Duration;

use futures::future::join_all;
use pillion_consul::Consul;
use pillion_schemas::kinds::proxy::Registration;
use pillion_schemas::text::quote;
use pillion_schemas::{Reason, Warning};

use super::AccessReview;
use super::destinations::Destination;

/// A status has a limited size, and one cause often stops many upstreams.
const MOST_WARNINGS: usize = 5;
/// A datacenter that does not answer must not hold up a status for the sake of a warning.
const TIMEOUT: Duration = Duration::from_secs(2);

impl AccessReview {
    /// `services` are the proxy and what it stands for, with their checks. What Consul will not tell gives no warning.
    pub(crate) async fn traffic_warnings<'a>(
        &self,
        consul: &Consul,
        proxy: &Registration,
        services: impl IntoIterator<Item = &'a Registration>,
    ) -> Vec<Warning> {
        let failing = Vec::from_iter(services.into_iter().filter_map(|service| {
            let (check, id) = (quote(service.critical.first()?), quote(&service.id));
            Some(Warning::new(Reason::ServiceUnhealthy, format!("the check {check} of {id} is critical")))
        }));
        let is_plain = |one: &&Destination| {
            !proxy.is_gateway() && !one.is_query && !one.has_custom_cluster && one.tenancy == *consul.tenancy()
        };
        let obstacles = self.destinations.named.iter().filter(is_plain).map(async |one| {
            let upstream = consul.upstream_health(&one.name, &one.datacenter).await.ok()?;
            let fault = consul.obstacle(proxy.service(), &upstream).await.ok()??;
            Some(Warning::new(fault.reason, fault.message()))
        });
        let answered = join_all(obstacles.map(|obstacle| tokio::time::timeout(TIMEOUT, obstacle))).await;
        failing.into_iter().chain(answered.into_iter().flatten().flatten()).take(MOST_WARNINGS).collect()
    }
}
