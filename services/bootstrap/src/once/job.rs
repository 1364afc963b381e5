//! `once`: see that the token will do, register, see that the proxy gets in, and write its bootstrap.

use std::fmt::Display;
use std::io::Write;

use futures::FutureExt;
use pillion_consul::{Consul, GrpcEndpoint};
use pillion_envoy::{XdsConnector, bootstrap as envoy};
use pillion_schemas::kinds::proxy::Registration;
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason};
use pillion_sys::{UsageError, files};
use secrecy::SecretString;

use super::definitions::Definitions;
use super::flags::Once;
use super::login::{Session, TokenSource};
use super::register::{check_room, doubt_about_port, give_up_port, register};
use super::target::{Target, not_in_catalog};
use super::{Failure, install, note, persist};
use crate::bound::Bound;
use crate::link;
use crate::output;
use crate::ports::{check_among, on_ports_of};
use crate::readiness::{Candidate, Review};
use crate::wanted::{Wanted, tenancy_of};

/// How often a sidecar asks Consul for a port of its own before that counts as a fault.
const PORT_TRIES: usize = 8;

enum Attempt {
    /// With the bootstrap, if it is to be printed.
    Done(Option<String>),
    /// The sidecar has given up a port that Consul chose for another too.
    PortShared,
}

/// What stays the same through all attempts.
struct Job<'a> {
    flags: &'a Once,
    definitions: &'a Definitions,
    /// `None` if there is only something to register.
    target: Option<Target>,
}

/// Central configuration can make a proxy transparent or send it through gateways, which shows only in what is registered.
fn modes(proxy: &Registration) -> Vec<&str> {
    let Some(details) = &proxy.proxy else { return Vec::new() };
    let of_upstreams = details.upstreams.iter().map(|upstream| upstream.mesh_gateway.mode.as_str());
    [details.mode.as_str(), &details.mesh_gateway.mode].into_iter().chain(of_upstreams).collect()
}

impl Once {
    pub(super) async fn run(mut self) -> Result<(), Failure> {
        // Through a link, so that the file which it leads to is the one that is replaced.
        self.output =
            self.output.filter(|path| path.as_os_str() != "-").map(|path| path.canonicalize().unwrap_or(path));
        if self.output.is_some() && self.files.iter().any(|file| file.canonicalize().ok() == self.output) {
            return Err(UsageError("--output names one of the files to register".into()).into());
        }
        let consul = Consul::new(&self.consul).map_err(UsageError)?;
        let mut definitions = Definitions::load(&self.files, self.definition.as_deref())?;
        self.envoy.lay_over(&mut definitions.spec);
        let consul = consul.within(&definitions.spec.tenancy().or(&self.tenancy.tenancy()));
        let target = self.target(&definitions.spec).map_err(UsageError)?;
        let job = Job { flags: &self, definitions: &definitions, target };
        job.check_listeners(&consul)?;
        // First, so that whatever gets registered can be deregistered by the hook.
        if let Some(directory) = &self.install {
            files::attempt("copy this program into", directory, install::copy_self).await?;
        }
        let mut session = Session::new(&self.login, &consul, &definitions, self.owner.output_owner);
        let attempt = async || {
            let (client, source) = session.client().await?;
            let attempt = job.carry_out(&client, source).await;
            session.learn_from(attempt).await
        };
        let ended = persist(self.timeout, attempt).await.and_then(|text| {
            let printed = std::io::stdout().lock().write_all(text.unwrap_or_default().as_bytes());
            printed.map_err(|error| Failure::Other(format!("cannot print the bootstrap: {error}")))
        });
        if ended.is_err() {
            session.abandon().await;
        }
        ended
    }
}

impl Job<'_> {
    fn trace(&self, step: impl Display) {
        if self.flags.enable_config_gen_logging {
            note(format_args!("debug: {step}"));
        }
    }

    /// The services of the files, and then any gateway that the flags define. With no `route`, it gets the usual port.
    fn wanted(&self, consul: &Consul, route: Option<&GrpcEndpoint>) -> Result<Vec<Wanted>, UsageError> {
        let spec = &self.definitions.spec;
        let mut services = spec.services.clone();
        if let Some(Target::NewGateway(kind)) = &self.target {
            services.push(self.flags.gateway.definition(
                kind,
                self.flags.proxy_id(),
                route.map_or(8443, GrpcEndpoint::gateway_port),
            ));
        }
        let wanted = services.into_iter().enumerate().map(|(index, service)| {
            let tenancy = tenancy_of(&service, spec, consul.tenancy());
            Wanted::new(service, tenancy).map_err(|invalid| self.definitions.place(index, invalid))
        });
        wanted.collect()
    }

    /// The proxy that gets the bootstrap and its service, if this run registers them.
    fn own<'a>(&self, wanted: &'a [Wanted]) -> Option<(&'a Wanted, &'a Registration)> {
        let target = self.target.as_ref()?;
        let parts = wanted.iter().flat_map(|wanted| wanted.parts().map(move |(_, expected)| (wanted, expected)));
        let mut matching =
            parts.filter(|(_, expected)| expected.proxy.is_some() && self.flags.is_target(target, expected));
        match target {
            Target::NewGateway(_) => matching.last(),
            _ => matching.next().filter(|_| matching.next().is_none()),
        }
    }

    fn check_listeners(&self, consul: &Consul) -> Result<(), UsageError> {
        let wanted = self.wanted(consul, None)?;
        let id = self.own(&wanted).map(|(_, proxy)| proxy.id.as_str());
        self.definitions.spec.check_listeners(id).map_err(|invalid| UsageError(invalid.to_string()))
    }

    /// Gives the bootstrap, if it is to be printed.
    async fn carry_out(&self, consul: &Consul, source: TokenSource) -> Result<Option<String>, Failure> {
        for _ in 0..PORT_TRIES {
            if let Attempt::Done(text) = self.attempt(consul, source).await? {
                return Ok(text);
            }
        }
        Err(Fault::passing(
            Reason::PortConflict,
            "each port that Consul chose for the sidecar was another service's too",
        )
        .into())
    }

    async fn attempt(&self, consul: &Consul, source: TokenSource) -> Result<Attempt, Failure> {
        let Some(target) = &self.target else {
            let wanted = self.wanted(consul, None)?;
            return self.register(consul, &wanted, source, async { None }).await.map(|_| Attempt::Done(None));
        };
        // The agent is slow to describe itself, so that goes on beside the rest.
        let route = self.flags.grpc.endpoint(consul, self.definitions.spec.xds_address.as_ref()).shared();
        let early_route = if matches!(target, Target::NewGateway(_)) { route.clone().await.ok() } else { None };
        let wanted = self.wanted(consul, early_route.as_ref())?;
        let registered = self.register(consul, &wanted, source, route.clone().map(Result::err));
        let (review, route) = futures::join!(registered, route);
        let review = review?;

        let own = self.own(&wanted);
        let consul = &own.map_or(consul.clone(), |(wanted, _)| consul.within(&wanted.tenancy));
        let (proxy, is_in_catalog) = self.proxy(consul, target, own).await?;
        self.trace(format_args!("the proxy is {}, of the kind {}", quote(&proxy.id), proxy.kind));
        let review = match review.filter(|_| own.is_some_and(|(_, expected)| modes(expected) == modes(&proxy))) {
            Some(review) => review,
            None => Review::new(consul, Vec::new(), Some(&proxy)).await?,
        };
        let token = self.token_for_envoy(consul, source, &review, &proxy).await?;
        // A server reads for a proxy of the catalog with the token of its stream.
        review.check_rights(own.is_some() || is_in_catalog, route.as_ref().err())?;

        let approach = XdsConnector { consul, grpc: &self.flags.grpc, spec: &self.definitions.spec, route: route? };
        let node_name = self.flags.envoy.node_name();
        let candidate = Candidate { proxy: &proxy, node_name, awaits_resources: own.is_none() };
        let gateway = self.flags.gateway.ready_address(approach.route.gateway_port());
        let entry_ports = review.entry_ports().into();
        let options = envoy::Options { entry_ports, ..self.flags.envoy.options(&self.definitions.spec, gateway) };
        let bound = Bound::new(&approach, &proxy, &options);
        let listed = async { if is_in_catalog { Ok(Vec::new()) } else { on_ports_of(consul, &proxy, &bound).await } };
        let (link, listed) = futures::join!(review.admit(&approach, candidate), listed);
        let (link, listed) = (link?, listed?);
        let alone = check_among(&proxy, &listed);
        let is_shared = !alone.as_ref().is_ok_and(Vec::is_empty);
        if is_shared && own.is_some_and(|(_, expected)| expected.port == 0) {
            give_up_port(consul, &proxy).await?;
            return Ok(Attempt::PortShared);
        }
        self.trace(format_args!("{} lets it in, with xDS {}", link.route.address, link.xds));

        let text = envoy::render(&proxy, &link, token.as_ref(), &options, &envoy::environment())?;
        let mut warnings = link::warnings(consul, &link).await;
        warnings.extend(review.warning().into_iter().chain(alone?).chain(bound.check(&proxy, &listed)?));
        if let Some((_, expected)) = own.filter(|_| review.acls_are_on()) {
            warnings.extend(doubt_about_port(consul, expected).await);
        }
        warnings.iter().for_each(|warning| note(format_args!("warning: {}: {}", warning.reason, warning.message)));
        if self.definitions.token.is_some() && source != TokenSource::Definition {
            note("warning: the `token` in the definition is not used, since this run was given another");
        }
        Ok(Attempt::Done(self.deliver(text).await?))
    }

    /// Registers nothing unless the token and the agent allow all of it. `route_fault` is any failure to find the gRPC port.
    async fn register(
        &self,
        consul: &Consul,
        wanted: &[Wanted],
        source: TokenSource,
        route_fault: impl Future<Output = Option<Fault>>,
    ) -> Result<Option<Review>, Failure> {
        if wanted.is_empty() {
            return Ok(None);
        }
        let (own, needs) = (self.own(wanted), wanted.iter().flat_map(Wanted::needs).collect());
        let home = own.map_or(consul.clone(), |(wanted, _)| consul.within(&wanted.tenancy));
        let (review, room) =
            futures::join!(Review::new(&home, needs, own.map(|(_, proxy)| proxy)), check_room(consul, wanted));
        let review = review?;
        if review.acls_are_on() {
            if let Some((_, proxy)) = own {
                self.token_for_envoy(consul, source, &review, proxy).await?;
            }
            review.check_rights(true, route_fault.await.as_ref())?;
        }
        room?;
        register(consul, wanted, self.definitions).await?;
        self.trace(format_args!(
            "registered: {}",
            Vec::from_iter(wanted.iter().map(|one| quote(one.marked.id()))).join(", ")
        ));
        Ok(Some(review))
    }

    /// The proxy as Consul holds it, and whether it is only in the catalog.
    async fn proxy(
        &self,
        consul: &Consul,
        target: &Target,
        own: Option<(&Wanted, &Registration)>,
    ) -> Result<(Registration, bool), Fault> {
        let (id, name) = match own {
            Some((_, expected)) => (expected.id.clone(), expected.name.clone()),
            None => self.flags.find(consul, target).await.map(|id| (id.clone(), id))?,
        };
        let mut found = consul.service(&id, &name).await?;
        let mut is_in_catalog = false;
        if let Some(node) = self.flags.envoy.node_name() {
            let Some(listed) = consul.catalog_service(node, &id).await? else {
                return Err(not_in_catalog(consul, node, &id).await);
            };
            is_in_catalog =
                found.as_ref().is_none_or(|local| (&local.address, local.port) != (&listed.address, listed.port));
            found = Some(listed);
        }
        let proxy = link::as_proxy(&id, found.as_ref())?;
        self.flags.check_choice(proxy)?;
        Ok((proxy.clone(), is_in_catalog))
    }

    /// A token that stood beside a check or another service was not meant for this Envoy.
    async fn token_for_envoy(
        &self,
        consul: &Consul,
        source: TokenSource,
        review: &Review,
        proxy: &Registration,
    ) -> Result<Option<SecretString>, Failure> {
        if source == TokenSource::Run || self.definitions.token_holders.contains(&proxy.id) {
            return Ok(consul.token().await?);
        }
        if !review.acls_are_on() {
            return Ok(None);
        }
        let problem =
            format!("the only token given is a check's or another service's, and not that of {}", quote(&proxy.id));
        let hint =
            "Give the proxy's token with `--token-file` or `CONSUL_HTTP_TOKEN`, or as the `token` of its own service";
        Err(Failure::Refused(Fault::stalled(Reason::TokenMissing, problem).with_hint(hint)))
    }

    /// Gives the bootstrap back if it is to be printed.
    async fn deliver(&self, text: String) -> Result<Option<String>, Fault> {
        let Some(path) = &self.flags.output else { return Ok(Some(text)) };
        let owner = self.flags.owner.output_owner;
        let written = files::attempt("write", path, move |path| match output::read(path, owner)? {
            Some(old) if old == text.as_bytes() => Ok(()),
            _ => output::write(path, text.as_bytes(), owner),
        });
        written.await?;
        self.trace(format_args!("the bootstrap is in {}", path.display()));
        Ok(None)
    }
}
