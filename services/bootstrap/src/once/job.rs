//! `once`: register, find the proxy, see that it gets in, and write its bootstrap.

use std::io::Write;

use pillion_consul::{Consul, Registration};
use pillion_runtime::{WrongCall, files};
use pillion_schemas::kinds::ConsulName;
use pillion_schemas::kinds::proxy::{ProxySpec, Service};
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason};

use super::definitions::Definitions;
use super::flags::Once;
use super::login::Session;
use super::{Failure, install, note, persist};
use crate::{envoy, link, output};

/// How the proxy that gets the bootstrap is known.
enum Target {
    Id(String),
    SidecarOf(String),
    /// The agent's only gateway of this kind.
    Gateway(String),
    /// A gateway of this kind, which the flags define.
    NewGateway(String),
}

impl Once {
    pub(super) async fn run(mut self) -> Result<(), Failure> {
        // Through a link, so that the file which it leads to is the one that is replaced.
        self.output =
            self.output.filter(|path| path.as_os_str() != "-").map(|path| path.canonicalize().unwrap_or(path));
        if self.output.is_some() && self.files.iter().any(|file| file.canonicalize().ok() == self.output) {
            return Err(WrongCall("--output names one of the files to register".into()).into());
        }
        let consul = Consul::new(&self.consul).map_err(WrongCall)?;
        let mut definitions = Definitions::load(&self.files, self.definition.as_deref())?;
        self.envoy.lay_over(&mut definitions.spec);
        let target = self.target(&definitions.spec).map_err(WrongCall)?;
        // First, so that whatever gets registered can be deregistered by the hook.
        if let Some(directory) = &self.install {
            files::attempt("copy this program into", directory, install::copy_self).await?;
        }
        let mut session = Session::new(&self.login, &consul, &definitions, self.owner.output_owner);
        let attempt = async || {
            let attempt = self.attempt(&session.client().await?, &definitions.spec, target.as_ref()).await;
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

    fn proxy_id(&self) -> Option<&ConsulName> {
        self.proxy_id.as_ref()?.0.as_ref()
    }

    fn sidecar_for(&self) -> Option<&ConsulName> {
        self.sidecar_for.as_ref()?.0.as_ref()
    }

    /// An id may come from an inherited variable, and must not quietly win over the other flags.
    fn check_choice(&self, proxy: &Registration) -> Result<(), Fault> {
        let behind = proxy.proxy.as_ref().map_or("", |details| &details.destination_service_id);
        let unmet = match (self.gateway.kind(), self.sidecar_for()) {
            (Some(kind), _) if kind != proxy.kind => format!("of the kind {kind}"),
            (_, Some(id)) if id.as_str() != behind => format!("a sidecar for {}", quote(id.as_str())),
            _ => return Ok(()),
        };
        Err(Fault::stalled(Reason::Conflict, format!("the proxy {} is not {unmet}", quote(&proxy.id)))
            .with_hint("Give only one of `--proxy-id` (CONNECT_PROXY_ID), `--sidecar-for` and `--gateway`"))
    }

    /// `None` if there is only something to register.
    fn target(&self, spec: &ProxySpec) -> Result<Option<Target>, String> {
        let (gateway, sidecar_for) = (self.gateway.kind(), self.sidecar_for());
        if self.gateway.expose_servers && !(self.gateway.register && gateway.as_deref() == Some("mesh-gateway")) {
            return Err("--expose-servers goes with --gateway mesh and --register".into());
        }
        let in_files: Vec<_> = spec.services.iter().filter_map(Service::proxy_id).collect();
        Ok(Some(match (gateway, sidecar_for, self.proxy_id()) {
            (Some(_), Some(_), _) => return Err("give --gateway or --sidecar-for, not both".into()),
            (Some(kind), ..) if self.gateway.register => Target::NewGateway(kind),
            _ if self.gateway.register => {
                return Err("--register goes with --gateway; a FILE is always registered".into());
            }
            (_, _, Some(id)) => Target::Id(id.to_string()),
            (Some(kind), ..) => Target::Gateway(kind),
            (_, Some(id), _) => Target::SidecarOf(id.to_string()),
            _ if spec.proxy_id.is_none() && in_files.len() > 1 => {
                return Err(format!("set --proxy-id to say which proxy gets the bootstrap: {}", in_files.join(", ")));
            }
            _ => match spec.bootstrapped() {
                Some(id) => Target::Id(id),
                None if spec.services.is_empty() => {
                    return Err("give a FILE to register, or one of --proxy-id, --sidecar-for and --gateway".into());
                }
                None if self.output.is_some() => {
                    return Err(
                        "no service has a proxy for --output; add `connect { sidecar_service {} }` to one".into()
                    );
                }
                None => return Ok(None),
            },
        }))
    }

    /// Gives the bootstrap, if it is to be printed.
    async fn attempt(
        &self,
        consul: &Consul,
        spec: &ProxySpec,
        target: Option<&Target>,
    ) -> Result<Option<String>, Fault> {
        let register = async {
            for service in &spec.services {
                consul.register(service).await?;
            }
            Ok::<_, Fault>(())
        };
        let Some(target) = target else { return register.await.map(|()| None) };
        // A refused registration is the cause of whatever follows it, so it is the failure to report.
        let (registered, route) = futures::join!(register, self.grpc.route(consul, spec));
        let route = registered.and(route)?;
        let id = self.find(consul, target, route.gateway_port()).await?;
        let name = spec.services.iter().flat_map(Service::names).find(|(known, _)| *known == id).map(|(_, name)| name);
        let found = consul.service(&id, name.as_ref().unwrap_or(&id)).await?;
        let proxy = link::as_proxy(&id, found.as_ref())?;
        self.check_choice(proxy)?;

        let options = self.envoy.options(spec, self.gateway.ready_address(route.gateway_port()));
        let link = self.grpc.open(consul, spec, route, Some(proxy)).await?;
        let text = envoy::render(proxy, &link, consul.token().await?.as_ref(), &options, &envoy::environment())?;
        for warning in link::warnings(consul, &link).await {
            note(format_args!("warning: {}: {}", warning.reason, warning.message));
        }
        let Some(path) = &self.output else { return Ok(Some(text)) };
        let owner = self.owner.output_owner;
        let written = files::attempt("write", path, move |path| match output::read(path, owner)? {
            Some(old) if old == text.as_bytes() => Ok(()),
            _ => output::write(path, text.as_bytes(), owner),
        });
        written.await.map(|()| None)
    }

    async fn find(&self, consul: &Consul, target: &Target, usual_port: u16) -> Result<String, Fault> {
        match target {
            Target::Id(id) => Ok(id.clone()),
            Target::NewGateway(kind) => {
                let gateway = self.gateway.definition(kind, self.proxy_id(), usual_port);
                consul.register(&gateway).await.map(|()| gateway.id().into())
            }
            Target::SidecarOf(id) => {
                let is_it = |found: &Registration| {
                    found.proxy.as_ref().is_some_and(|proxy| proxy.destination_service_id == *id)
                };
                the_one(consul, &format!("sidecar for {}", quote(id)), &format!("{id}-sidecar-proxy"), is_it).await
            }
            Target::Gateway(kind) => {
                let name = self.gateway.service.as_ref().map(ConsulName::as_str);
                let is_it = |found: &Registration| found.kind == *kind && name.is_none_or(|name| found.name == name);
                the_one(consul, kind, name.unwrap_or(kind), is_it).await
            }
        }
    }
}

async fn the_one(
    consul: &Consul,
    what: &str,
    usual_id: &str,
    is_it: impl Fn(&Registration) -> bool,
) -> Result<String, Fault> {
    let ids: Vec<_> = consul.visible_services().await?.into_values().filter(is_it).map(|found| found.id).collect();
    match &ids[..] {
        [id] => Ok(id.clone()),
        [] => {
            // A list hides what the token may not read. Asking by id is refused instead.
            consul.service(usual_id, usual_id).await?;
            Err(Fault::awaited(Reason::ProxyNotRegistered, format!("the agent has no {what} that this token can read"))
                .with_hint("Register it, give the token service:read on it, or name it with `--proxy-id`"))
        }
        _ => Err(Fault::stalled(Reason::Conflict, format!("the agent has more than one {what}: {}", ids.join(", ")))
            .with_hint("Name one with `--proxy-id`, or deregister those that are left over")),
    }
}
