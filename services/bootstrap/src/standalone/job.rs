//! The work that `once` and `run` share: it checks the token, registers, probes the stream, and renders the bootstrap.

use std::cell::Cell;
use std::fmt::Display;

use futures::FutureExt;
use pillion_consul::{Consul, GrpcEndpoint};
use pillion_envoy::{XdsConnector, bootstrap};
use pillion_schemas::kinds::proxy::{Registration, Xds};
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason, Warning};
use pillion_sys::UsageError;
use secrecy::SecretString;

use super::definitions::Definitions;
use super::flags::JobFlags;
use super::login::TokenSource;
use super::register::{RUN_MARK, Registering, check_conflicts, give_up_port, register, unverified_port_warning};
use super::selector::{ProxySelector, not_in_catalog};
use super::{CommandError, install, note};
use crate::ports::{HostListeners, check_port, services_on_ports_of};
use crate::readiness::{AccessReview, expiry_warnings};
use crate::registration::desired::{DesiredService, tenancy_of};
use crate::registration::require_proxy;

/// A sidecar asks Consul this often for a port of its own before that counts as a fault.
const PORT_TRIES: usize = 8;

enum Attempt {
    /// There is no proxy if there was only something to register.
    Done(Option<ServedProxy>),
    /// The sidecar has given up a port that Consul chose for another too.
    PortShared,
}

/// A proxy whose stream Consul has let in.
pub(super) struct ServedProxy {
    pub(super) bootstrap: String,
    pub(super) xds: Xds,
    pub(super) warnings: Vec<Warning>,
}

/// What stays the same through all attempts.
pub(super) struct Job {
    pub(super) flags: JobFlags,
    pub(super) definitions: Definitions,
    /// This client has the settings' token, and the namespace of whatever names none.
    pub(super) consul: Consul,
    /// No proxy is selected if there is only something to register.
    pub(super) selector: Option<ProxySelector>,
    /// For `run`, the bootstrap leads to a relay at this socket.
    pub(super) relay: Option<String>,
    /// For `run`, each service is registered with this value of [`RUN_MARK`].
    pub(super) mark: Option<String>,
    /// An attempt has come so far that something may be registered, even if it has failed or been cut off since.
    pub(super) may_have_registered: Cell<bool>,
}

/// Lists the modes of a proxy. Central configuration can change them, which shows only in what is registered.
fn modes(proxy: &Registration) -> Vec<&str> {
    let Some(details) = &proxy.proxy else { return Vec::new() };
    let of_upstreams = details.upstreams.iter().map(|upstream| upstream.mesh_gateway.mode.as_str());
    [details.mode.as_str(), &details.mesh_gateway.mode].into_iter().chain(of_upstreams).collect()
}

impl Job {
    pub(super) async fn new(mut flags: JobFlags) -> Result<Self, CommandError> {
        // Links are resolved, so that the file which a link leads to is the one that is replaced.
        flags.output =
            flags.output.filter(|path| path.as_os_str() != "-").map(|path| path.canonicalize().unwrap_or(path));
        if flags.output.is_some() && flags.files.iter().any(|file| file.canonicalize().ok() == flags.output) {
            return Err(UsageError("--output names one of the files to register".into()).into());
        }
        let consul = Consul::new(&flags.consul).map_err(UsageError)?;
        let mut definitions = Definitions::load(&flags.files, flags.definition.as_deref())?;
        flags.envoy.override_spec(&mut definitions.spec);
        let consul = consul.within(&definitions.spec.tenancy().or(&flags.tenancy.tenancy()));
        let selector = flags.selector(&definitions.spec).map_err(UsageError)?;
        let job =
            Self { flags, definitions, consul, selector, relay: None, mark: None, may_have_registered: false.into() };
        job.check_listeners(&job.consul)?;
        // The copy comes first, so that the stop hook can deregister whatever gets registered.
        if let Some(directory) = &job.flags.install {
            install::into(directory).await?;
        }
        Ok(job)
    }

    pub(super) fn trace(&self, step: impl Display) {
        if self.flags.enable_config_gen_logging {
            note(format_args!("debug: {step}"));
        }
    }

    /// Lists the services of the files, and then any gateway that the flags define.
    pub(super) fn desired(
        &self,
        consul: &Consul,
        endpoint: Option<&GrpcEndpoint>,
    ) -> Result<Vec<DesiredService>, UsageError> {
        let spec = &self.definitions.spec;
        let mut services = spec.services.clone();
        if let Some(ProxySelector::NewGateway(kind)) = &self.selector {
            let usual_port = endpoint.map_or(8443, GrpcEndpoint::gateway_port);
            services.push(self.flags.gateway.definition(kind, self.flags.proxy_id(), usual_port));
        }
        let desired = services.into_iter().enumerate().map(|(index, mut service)| {
            service.meta.extend(self.mark.clone().map(|mark| (RUN_MARK.into(), mark)));
            let tenancy = tenancy_of(&service, spec, consul.tenancy());
            DesiredService::new(service, tenancy).map_err(|invalid| self.definitions.locate(index, invalid))
        });
        desired.collect()
    }

    /// Finds the selected proxy among those that this run registers, and returns a client for its namespace.
    fn own_proxy<'a>(&self, consul: &Consul, desired: &'a [DesiredService]) -> (Consul, Option<&'a Registration>) {
        let Some(selector) = &self.selector else { return (consul.clone(), None) };
        let all = desired.iter().flat_map(|one| one.expected.iter().map(move |expected| (&one.tenancy, expected)));
        let matching =
            all.filter(|(_, expected)| expected.proxy.is_some() && self.flags.is_selected(selector, expected));
        match (selector, &Vec::from_iter(matching)[..]) {
            (ProxySelector::NewGateway(_), [.., (tenancy, proxy)]) | (_, [(tenancy, proxy)]) => {
                (consul.within(tenancy), Some(proxy))
            }
            _ => (consul.clone(), None),
        }
    }

    fn check_listeners(&self, consul: &Consul) -> Result<(), UsageError> {
        let desired = self.desired(consul, None)?;
        let id = self.own_proxy(consul, &desired).1.map(|proxy| proxy.id.as_str());
        self.definitions.spec.check_listeners(id).map_err(|invalid| UsageError(invalid.to_string()))
    }

    pub(super) async fn run(
        &self,
        consul: &Consul,
        source: TokenSource,
        registering: Registering,
    ) -> Result<Option<ServedProxy>, CommandError> {
        for _ in 0..PORT_TRIES {
            if let Attempt::Done(served) = self.attempt(consul, source, registering).await? {
                return Ok(served);
            }
        }
        let problem = "each port that Consul chose for the sidecar was another service's too";
        Err(Fault::passing(Reason::PortConflict, problem).into())
    }

    async fn attempt(
        &self,
        consul: &Consul,
        source: TokenSource,
        registering: Registering,
    ) -> Result<Attempt, CommandError> {
        let Self { flags, definitions, .. } = self;
        let Some(selector) = &self.selector else {
            self.register(consul, &self.desired(consul, None)?, source, registering, async { None }).await?;
            return Ok(Attempt::Done(None));
        };
        // The agent is slow to describe itself, so the search for its gRPC port goes on beside the registration.
        let endpoint = flags.grpc.endpoint(consul, definitions.spec.xds_address.as_ref()).shared();
        let for_gateway =
            if matches!(selector, ProxySelector::NewGateway(_)) { endpoint.clone().await.ok() } else { None };
        let desired = self.desired(consul, for_gateway.as_ref())?;
        let registered = self.register(consul, &desired, source, registering, endpoint.clone().map(Result::err));
        let (review, endpoint) = futures::join!(registered, endpoint);
        let review = review?;

        let (consul, expected) = self.own_proxy(consul, &desired);
        let consul = &consul;
        let (proxy, is_only_in_catalog) = self.read_proxy(consul, selector, expected).await?;
        self.trace(format_args!("the proxy is {}, of the kind {}", quote(&proxy.id), proxy.kind));
        let review = match (review, expected) {
            (Some(review), Some(expected)) if modes(expected) == modes(&proxy) => review,
            _ => AccessReview::new(consul, Vec::new(), Some(&proxy)).await?,
        };
        let token = self.token_for_envoy(consul, source, &review, &proxy).await?;
        // For a proxy that is only in the catalog, a server reads the upstreams with the token of its stream.
        review.check_rights(expected.is_some() || is_only_in_catalog, endpoint.as_ref().err())?;

        let connector = XdsConnector { consul, grpc: &flags.grpc, spec: &definitions.spec, endpoint: endpoint? };
        let gateway = flags.gateway.ready_address(connector.endpoint.gateway_port());
        let options =
            bootstrap::Options { relay: self.relay.clone(), ..flags.envoy.options(&definitions.spec, gateway) };
        let options = review.bootstrap_options(options);
        let listeners = HostListeners::new(&connector, &proxy, &options);
        let listed = async {
            if is_only_in_catalog { Ok(Vec::new()) } else { services_on_ports_of(consul, &proxy, &listeners).await }
        };
        let awaits_resources = expected.is_none() || registering == Registering::AfterDenial;
        let probed = review.probe(&connector, &proxy, flags.envoy.node_name(), awaits_resources);
        let (connection, listed) = futures::join!(probed, listed);
        let (connection, listed) = (connection?, listed?);
        let port_check = check_port(&proxy, &listed);
        let is_shared = !port_check.as_ref().is_ok_and(Vec::is_empty);
        if is_shared && expected.is_some_and(|expected| expected.port == 0) {
            give_up_port(consul, &proxy).await?;
            return Ok(Attempt::PortShared);
        }
        self.trace(format_args!("{} lets it in, with xDS {}", connection.endpoint.address, connection.xds));

        let bootstrap = bootstrap::render(&proxy, &connection, token.as_ref(), &options)?;
        let mut warnings = expiry_warnings(consul, &connection).await;
        warnings.extend(review.warning().into_iter().chain(port_check?).chain(listeners.check(&proxy, &listed)?));
        if let Some(expected) = expected.filter(|_| review.acls_are_on) {
            warnings.extend(unverified_port_warning(consul, expected).await);
        }
        if self.relay.is_some() && review.acls_are_on && expected.is_none() && !is_only_in_catalog {
            let problem = "another program has registered the proxy, with a token that cannot be checked from here. If \
                           that one is revoked, Consul may stop sending changes, even a deny, and not say so";
            warnings.push(Warning::new(Reason::RegisteredElsewhere, problem));
        }
        if definitions.token.is_some() && source != TokenSource::Definition && registering == Registering::First {
            note("warning: the `token` in the definition is not used, since this run was given another");
        }
        Ok(Attempt::Done(Some(ServedProxy { bootstrap, xds: connection.xds, warnings })))
    }

    /// Registers nothing unless the token and the agent allow all of it. `grpc_fault` is a failure to find gRPC.
    async fn register(
        &self,
        consul: &Consul,
        desired: &[DesiredService],
        source: TokenSource,
        registering: Registering,
        grpc_fault: impl Future<Output = Option<Fault>>,
    ) -> Result<Option<AccessReview>, CommandError> {
        if desired.is_empty() {
            return Ok(None);
        }
        let needs = desired.iter().flat_map(DesiredService::needs).collect();
        let (home, proxy) = self.own_proxy(consul, desired);
        let (review, conflicts) =
            futures::join!(AccessReview::new(&home, needs, proxy), check_conflicts(consul, desired));
        let review = review?;
        if review.acls_are_on {
            if let Some(proxy) = proxy {
                self.token_for_envoy(consul, source, &review, proxy).await?;
            }
            review.check_rights(true, grpc_fault.await.as_ref())?;
        }
        conflicts?;
        self.may_have_registered.set(true);
        register(consul, desired, &self.definitions, registering).await?;
        let ids = Vec::from_iter(desired.iter().map(|one| quote(one.definition.id())));
        self.trace(format_args!("registered: {}", ids.join(", ")));
        Ok(Some(review))
    }

    /// Fails unless Consul takes the token, and still has the services and the proxy.
    pub(super) async fn check_registered(&self, consul: &Consul) -> Result<(), CommandError> {
        let desired = self.desired(consul, None)?;
        for DesiredService { tenancy, expected, .. } in &desired {
            for Registration { id, name, .. } in expected {
                let forgotten =
                    || Fault::awaited(Reason::ProxyNotRegistered, format!("the agent has lost {}", quote(id)));
                consul
                    .within(tenancy)
                    .service(id, name)
                    .await?
                    .ok_or_else(|| forgotten().with_hint("It is being registered again"))?;
            }
        }
        if let (Some(selector), (_, None)) = (&self.selector, self.own_proxy(consul, &desired)) {
            self.read_proxy(consul, selector, None).await?;
        }
        Ok(())
    }

    /// Fails if the token has lost a right that the proxy needs, or lacks one that it has come to need.
    pub(super) async fn check_rights(&self, consul: &Consul) -> Result<(), CommandError> {
        let (Some(selector), desired) = (&self.selector, self.desired(consul, None)?) else { return Ok(()) };
        let (consul, expected) = self.own_proxy(consul, &desired);
        let (proxy, is_only_in_catalog) = self.read_proxy(&consul, selector, expected).await?;
        let needs = desired.iter().flat_map(DesiredService::needs).collect();
        let review = AccessReview::new(&consul, needs, Some(&proxy)).await?;
        Ok(review.check_rights(expected.is_some() || is_only_in_catalog, None)?)
    }

    /// Reads the proxy as Consul holds it, and tells whether it is only in the catalog and not on this agent.
    async fn read_proxy(
        &self,
        consul: &Consul,
        selector: &ProxySelector,
        expected: Option<&Registration>,
    ) -> Result<(Registration, bool), Fault> {
        let (id, name) = match expected {
            Some(expected) => (expected.id.clone(), expected.name.clone()),
            None => self.flags.find(consul, selector).await.map(|id| (id.clone(), id))?,
        };
        let mut found = consul.service(&id, &name).await?;
        let mut is_only_in_catalog = false;
        if let Some(node) = self.flags.envoy.node_name() {
            let Some(listed) = consul.catalog_service(node, &id).await? else {
                return Err(not_in_catalog(consul, node, &id).await);
            };
            is_only_in_catalog =
                found.as_ref().is_none_or(|local| (&local.address, local.port) != (&listed.address, listed.port));
            found = Some(listed);
        }
        let proxy = require_proxy(&id, found.as_ref())?;
        self.flags.check_selection(proxy)?;
        Ok((proxy.clone(), is_only_in_catalog))
    }

    /// A token that stood beside a check or another service was not meant for this Envoy.
    async fn token_for_envoy(
        &self,
        consul: &Consul,
        source: TokenSource,
        review: &AccessReview,
        proxy: &Registration,
    ) -> Result<Option<SecretString>, CommandError> {
        if source == TokenSource::Run || self.definitions.token_holders.contains(&proxy.id) {
            return Ok(consul.token().await?);
        }
        if !review.acls_are_on {
            return Ok(None);
        }
        let problem =
            format!("the only token given is a check's or another service's, and not that of {}", quote(&proxy.id));
        let hint =
            "Give the proxy's token with `--token-file` or `CONSUL_HTTP_TOKEN`, or as the `token` of its own service";
        Err(CommandError::Refused(Fault::stalled(Reason::TokenMissing, problem).with_hint(hint)))
    }
}
