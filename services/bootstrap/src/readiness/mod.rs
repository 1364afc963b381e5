//! Finds out whether requests can get through a proxy, as far as its node can know.
//!
//! An [`AccessReview`] comes first, and asks Consul what the token may do. It needs no registration, which matters:
//! Consul reads a proxy's upstreams with the token that registered it, and keeps what a weak one saw for minutes after
//! the policy is corrected. [`AccessReview::probe`] then opens the proxy's stream as Envoy will.

mod destinations;
mod rights;
mod traffic;

use std::collections::BTreeSet;
use std::time::SystemTime;

use futures::future::try_join_all;
use pillion_consul::{Consul, Permission, ScopedPermission, denied};
use pillion_envoy::{ProbeDepth, ProbedProxy, XdsConnection, XdsConnector, XdsResources, bootstrap};
use pillion_schemas::kinds::proxy::Registration;
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason, Warning};

use destinations::{Destination, Destinations};
use rights::DestinationAccess;

/// Where a proxy sends requests, and which of the rights for that its token lacks. With ACLs off, it lacks none.
#[derive(Debug, Default)]
pub(crate) struct AccessReview {
    destinations: Destinations,
    pub(crate) acls_are_on: bool,
    has_token: bool,
    /// The token lacks these rights for registering, for the stream, or for the proxy's kind.
    lacking: Vec<ScopedPermission>,
    /// This list matches the named destinations one for one, unless no rights were checked.
    access: Vec<DestinationAccess>,
    /// Says why Consul would not tell what the token may do.
    unchecked: Option<Fault>,
}

impl AccessReview {
    /// `consul` must have the proxy's token, namespace and partition. `needs` lists what else the token is used for.
    pub(crate) async fn new(
        consul: &Consul,
        mut needs: Vec<ScopedPermission>,
        proxy: Option<&Registration>,
    ) -> Result<Self, Fault> {
        let mut review = Self::default();
        if let Some(proxy) = proxy {
            review.destinations = Destinations::of(consul, proxy).await?;
            needs.push(Permission::WriteService(proxy.service().into()).within(consul.tenancy()));
            needs.extend(review.destinations.needs.iter().cloned());
        }
        let token = consul.token().await?;
        match consul.lacking(&needs).await {
            Ok(None) => return Ok(review),
            Ok(Some(lacking)) => {
                if !lacking.is_empty()
                    && let Some(outage) = consul.outage(token.as_ref()).await
                {
                    return Err(outage);
                }
                review.lacking = lacking;
                review.access =
                    try_join_all(review.destinations.named.iter().map(|one| rights::check(consul, one))).await?;
            }
            // The call that asks about rights is an internal one, which some agents are set to block.
            Err(fault) if fault.reason == Reason::Unsupported => match consul.token_info().await {
                Ok(None) => return Ok(review),
                _ => review.unchecked = Some(fault),
            },
            Err(fault) => return Err(fault),
        }
        Ok(Self { acls_are_on: true, has_token: token.is_some(), ..review })
    }

    /// Adds to `options` the ports that a gateway's config entry has it listen on.
    pub(crate) fn bootstrap_options(&self, options: bootstrap::Options) -> bootstrap::Options {
        bootstrap::Options { entry_ports: self.destinations.ports.clone(), ..options }
    }

    fn by_destination(&self) -> impl Iterator<Item = (&Destination, &DestinationAccess)> {
        self.destinations.named.iter().zip(&self.access)
    }

    /// Names every right that the token lacks, in one fault. `grpc_fault` is any failure to find the gRPC port.
    ///
    /// Another program may have registered the proxy with a wider token. So unless this token `is_registrar`, what the
    /// stream can prove is left to [`Self::probe`].
    pub(crate) fn check_rights(&self, is_registrar: bool, grpc_fault: Option<&Fault>) -> Result<(), Fault> {
        let is_fatal = |(destination, access): (&Destination, &DestinationAccess)| {
            let is_provable = access.sole_target.is_some() || (access.is_chain_hidden && destination.port.is_some());
            !access.lacking.is_empty() && (is_registrar || !is_provable)
        };
        if self.lacking.is_empty() && !self.by_destination().any(is_fatal) {
            return Ok(());
        }
        let needs_agent = grpc_fault.is_some_and(Fault::is_denial);
        self.denial(needs_agent.then(|| Permission::ReadAgent.within(&Default::default()))).map_or(Ok(()), Err)
    }

    fn denial(&self, more: Option<ScopedPermission>) -> Option<Fault> {
        let of_destinations = self.access.iter().flat_map(|access| &access.lacking);
        let all = Vec::from_iter(self.lacking.iter().chain(of_destinations).cloned().chain(more));
        (!all.is_empty()).then(|| denied(&all, &all, self.has_token))
    }

    /// Says what remains uncertain about a proxy that has passed the probe.
    pub(crate) fn warning(&self) -> Option<Warning> {
        if let Some(fault) = &self.unchecked {
            let message = format!("the token's rights are not checked: {}", fault.message());
            return Some(Warning::new(fault.reason, message));
        }
        let rules = BTreeSet::from_iter(self.access.iter().flat_map(|one| one.lacking.iter().chain(&one.doubtful)));
        let rules = Vec::from_iter(rules.into_iter().map(ScopedPermission::rule)).join(" ");
        let message =
            format!("it cannot be shown that every instance of each upstream is served; the token lacks `{rules}`");
        (!rules.is_empty()).then(|| Warning::new(Reason::TokenDenied, message))
    }

    /// Consul says nothing to a gateway that has no entry yet.
    pub(crate) fn may_be_silent(&self, proxy: &Registration) -> bool {
        proxy.is_gateway() && self.destinations.named.is_empty()
    }

    /// Opens the stream of `proxy`, whose node is the agent's unless `node_name` says otherwise. If it
    /// `awaits_resources`, Consul must also serve the proxy's listeners and endpoints, and not only let it in.
    pub(crate) async fn probe(
        &self,
        connector: &XdsConnector<'_>,
        proxy: &Registration,
        node_name: Option<&str>,
        awaits_resources: bool,
    ) -> Result<XdsConnection, Fault> {
        let expected = if awaits_resources { self.expected(connector.consul).await? } else { XdsResources::default() };
        let probed = ProbedProxy { registration: proxy, node_name, may_be_silent: self.may_be_silent(proxy), expected };
        match connector.connect(ProbeDepth::Proxy(&probed)).await {
            Ok(connection) if connection.missing.is_empty() => Ok(connection),
            Ok(connection) => Err(self.denial(None).unwrap_or_else(|| self.not_served(&connection.missing))),
            // Consul 1.8 serves nothing at all while one upstream is hidden.
            Err(fault) if fault.reason == Reason::GrpcUnreachable => match self.denial(None) {
                Some(denial) if connector.connect(ProbeDepth::Connection).await.is_ok() => Err(denial),
                _ => Err(fault),
            },
            Err(fault) => Err(fault),
        }
    }

    /// Expects each destination's listener, and endpoints for those that have instances or whose instances are hidden.
    async fn expected(&self, consul: &Consul) -> Result<XdsResources, Fault> {
        let clusters = self.access.iter().map(async |access| {
            let Some(target) = &access.sole_target else { return Ok(None) };
            let is_expected = !access.lacking.is_empty()
                || consul.within(&target.tenancy).instances(&target.service, "").await?.visible > 0;
            Ok::<_, Fault>(is_expected.then(|| target.cluster.clone()))
        });
        Ok(XdsResources {
            listener_ports: self.by_destination().filter_map(|(destination, _)| destination.port).collect(),
            clusters: try_join_all(clusters).await?.into_iter().flatten().collect(),
        })
    }

    fn not_served(&self, missing: &XdsResources) -> Fault {
        let (mut lacks, mut rules) = (Vec::new(), Vec::new());
        for (destination, access) in self.by_destination() {
            let name = quote(&destination.name);
            if destination.port.is_some_and(|port| missing.listener_ports.contains(&port)) {
                lacks.push(format!("no listener for {name}"));
                rules.extend(rights::usual_needs(&destination.name, &destination.tenancy));
            } else if let Some(target) =
                access.sole_target.as_ref().filter(|one| missing.clusters.contains(&one.cluster))
            {
                lacks.push(format!("no endpoints for {name}"));
                rules.extend(rights::usual_needs(&target.service, &target.tenancy));
            }
        }
        let hint = "Register the proxy with a token that has the rules in `policy`. If its token has only just been given \
                    them, Consul can take ten minutes to notice, and a new token is quicker";
        Fault::awaited(Reason::UpstreamNotServed, format!("Consul gives the proxy {}", lacks.join(", ")))
            .with_hint(hint)
            .with_policy(denied(&rules, &rules, true).policy())
    }
}

/// Warns of what will expire soon, of the token and of the certificates on both of the agent's ports.
pub(crate) async fn expiry_warnings(consul: &Consul, connection: &XdsConnection) -> Vec<Warning> {
    let now = SystemTime::now().into();
    let mut all = Vec::new();
    if let Ok(Some(_)) = consul.token().await
        && let Ok(Some(facts)) = consul.token_info().await
    {
        all.extend(facts.warning(now));
    }
    for warning in consul.certificates().iter().chain(&connection.certificates).filter_map(|found| found.warning(now)) {
        if !all.contains(&warning) {
            all.push(warning);
        }
    }
    all
}
