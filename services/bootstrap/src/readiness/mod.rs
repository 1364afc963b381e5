//! Whether requests can get through a proxy, as far as its node can know. The service, `once` and `doctor` share this.
//!
//! A [`Review`] comes first, and asks Consul what the token may do. It needs no registration, which matters: Consul
//! reads a proxy's upstreams with the token that registered it, and keeps what a weak one saw for minutes after the
//! policy is mended. [`Review::admit`] then opens the proxy's stream as Envoy will.

mod destinations;
mod rights;

use futures::future::try_join_all;
use pillion_consul::{Consul, Need, Permission, denied};
use pillion_envoy::{ProbeDepth, ProbedProxy, XdsConnection, XdsConnector, XdsResources, node_metadata};
use pillion_schemas::kinds::proxy::Registration;
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason, Warning};

use destinations::{Destination, Destinations};
use rights::Reach;

#[derive(Debug)]
pub(crate) struct Review {
    destinations: Destinations,
    /// `None` if ACLs are off.
    access: Option<Access>,
}

#[derive(Debug, Default)]
struct Access {
    has_token: bool,
    /// For registering, for the stream, and for the proxy's kind.
    lacking: Vec<Need>,
    /// One for each named destination.
    reaches: Vec<Reach>,
    /// Why Consul would not say what the token may do.
    unchecked: Option<Fault>,
}

/// The proxy whose stream is to be opened.
pub(crate) struct Candidate<'a> {
    pub(crate) proxy: &'a Registration,
    /// The node that it is on, if that is not the agent's.
    pub(crate) node_name: Option<&'a str>,
    /// Whether to wait until Consul serves its listeners and endpoints, and not only until it is let in.
    pub(crate) awaits_resources: bool,
}

impl Review {
    /// `consul` has the proxy's token, namespace and partition. `needs` is what else the token is wanted for.
    pub(crate) async fn new(
        consul: &Consul,
        mut needs: Vec<Need>,
        proxy: Option<&Registration>,
    ) -> Result<Self, Fault> {
        let mut destinations = Destinations::default();
        if let Some(proxy) = proxy {
            destinations = Destinations::of(consul, proxy).await?;
            needs.push(Permission::WriteService(proxy.service().into()).within(consul.tenancy()));
            needs.extend(destinations.needs.iter().cloned());
        }
        let token = consul.token().await?;
        let mut access = Access { has_token: token.is_some(), ..Access::default() };
        match consul.lacking(&needs).await {
            Ok(None) => return Ok(Self { destinations, access: None }),
            Ok(Some(lacking)) => {
                if !lacking.is_empty() {
                    consul.outage(token.as_ref()).await.map_or(Ok(()), Err)?;
                }
                access.lacking = lacking;
                access.reaches = try_join_all(destinations.named.iter().map(|one| rights::reach(consul, one))).await?;
            }
            // The call that asks about rights is an internal one, which some agents are set to block.
            Err(fault) if fault.reason == Reason::Unsupported => match consul.token_facts().await {
                Ok(None) => return Ok(Self { destinations, access: None }),
                _ => access.unchecked = Some(fault),
            },
            Err(fault) => return Err(fault),
        }
        Ok(Self { destinations, access: Some(access) })
    }

    pub(crate) fn acls_are_on(&self) -> bool {
        self.access.is_some()
    }

    /// The ports that a gateway's entry has it listen on.
    pub(crate) fn entry_ports(&self) -> &[u16] {
        &self.destinations.ports
    }

    fn reaches(&self) -> impl Iterator<Item = (&Destination, &Reach)> {
        self.destinations.named.iter().zip(self.access.iter().flat_map(|access| &access.reaches))
    }

    /// Every right that the token lacks, in one fault. No I/O.
    ///
    /// Another program may have registered the proxy with a wider token. So unless `is_registrar`, what the stream
    /// can prove is left to [`Self::admit`]. `route` is any failure to find the gRPC port.
    pub(crate) fn check_rights(&self, is_registrar: bool, route: Option<&Fault>) -> Result<(), Fault> {
        let Some(access) = &self.access else { return Ok(()) };
        let is_fatal = |(destination, reach): (&Destination, &Reach)| {
            let is_provable = reach.sole_target.is_some() || (reach.is_chain_hidden && destination.port.is_some());
            !reach.lacking.is_empty() && (is_registrar || !is_provable)
        };
        if access.lacking.is_empty() && !self.reaches().any(is_fatal) {
            return Ok(());
        }
        let route_is_denied = route.is_some_and(Fault::is_denial);
        self.denial(route_is_denied.then(|| Permission::ReadAgent.within(&Default::default()))).map_or(Ok(()), Err)
    }

    fn denial(&self, more: Option<Need>) -> Option<Fault> {
        let access = self.access.as_ref()?;
        let of_destinations = access.reaches.iter().flat_map(|reach| &reach.lacking);
        let all = Vec::from_iter(access.lacking.iter().chain(of_destinations).cloned().chain(more));
        (!all.is_empty()).then(|| denied(&all, &all, access.has_token))
    }

    /// For a proxy that has been admitted.
    pub(crate) fn warning(&self) -> Option<Warning> {
        if let Some(fault) = &self.access.as_ref()?.unchecked {
            return Some(Warning::new(
                fault.reason,
                format!("the token's rights are not checked: {}", fault.message()),
            ));
        }
        let mut rules =
            Vec::from_iter(self.reaches().flat_map(|(_, reach)| reach.lacking.iter().chain(&reach.doubtful)));
        rules.sort();
        rules.dedup();
        let rules = Vec::from_iter(rules.into_iter().map(Need::rule)).join(" ");
        let message =
            format!("it cannot be shown that every instance of each upstream is served; the token lacks `{rules}`");
        (!rules.is_empty()).then(|| Warning::new(Reason::TokenDenied, message))
    }

    pub(crate) async fn admit(
        &self,
        approach: &XdsConnector<'_>,
        candidate: Candidate<'_>,
    ) -> Result<XdsConnection, Fault> {
        let Candidate { proxy, node_name, awaits_resources } = candidate;
        let expected = if awaits_resources { self.expected(approach.consul).await? } else { XdsResources::default() };
        let probed = ProbedProxy {
            id: &proxy.id,
            service: proxy.service(),
            metadata: node_metadata(proxy, node_name),
            may_be_silent: proxy.is_gateway() && self.destinations.named.is_empty(),
            expected: &expected,
        };
        match approach.open(ProbeDepth::Proxy(&probed)).await {
            Ok((link, missing)) if missing.is_empty() => Ok(link),
            Ok((_, missing)) => Err(self.denial(None).unwrap_or_else(|| self.not_served(&missing))),
            // Consul 1.8 serves nothing at all while one upstream is hidden.
            Err(fault) if fault.reason == Reason::GrpcUnreachable => match self.denial(None) {
                Some(denial) if approach.open(ProbeDepth::Connection).await.is_ok() => Err(denial),
                _ => Err(fault),
            },
            Err(fault) => Err(fault),
        }
    }

    /// Each destination's listener, and endpoints for those that have instances or whose instances are out of sight.
    async fn expected(&self, consul: &Consul) -> Result<XdsResources, Fault> {
        let clusters = self.reaches().map(async |(_, reach)| {
            let Some(target) = &reach.sole_target else { return Ok(None) };
            let is_expected = !reach.lacking.is_empty()
                || consul.within(&target.tenancy).instances(&target.service, "").await?.visible > 0;
            Ok::<_, Fault>(is_expected.then(|| target.cluster.clone()))
        });
        Ok(XdsResources {
            listener_ports: self.reaches().filter_map(|(destination, _)| destination.port).collect(),
            clusters: try_join_all(clusters).await?.into_iter().flatten().collect(),
        })
    }

    fn not_served(&self, missing: &XdsResources) -> Fault {
        let (mut lacks, mut rules) = (Vec::new(), Vec::new());
        for (destination, reach) in self.reaches() {
            let name = quote(&destination.name);
            if destination.port.is_some_and(|port| missing.listener_ports.contains(&port)) {
                lacks.push(format!("no listener for {name}"));
                rules.extend(rights::usual_needs(&destination.name, &destination.tenancy));
            } else if let Some(target) =
                reach.sole_target.as_ref().filter(|one| missing.clusters.contains(&one.cluster))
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
