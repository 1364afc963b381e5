//! Works out from the flags which proxy gets the bootstrap, and finds that proxy in Consul.

use pillion_consul::{Consul, Permission, denied};
use pillion_schemas::kinds::ConsulName;
use pillion_schemas::kinds::proxy::{ProxySpec, Registration, Service};
use pillion_schemas::text::{LINE_LIMIT, one_line, quote};
use pillion_schemas::{Fault, Reason};

use super::flags::JobFlags;

pub(super) enum ProxySelector {
    Id(String),
    SidecarOf(String),
    /// Selects the agent's only gateway of this kind.
    Gateway(String),
    /// Selects a gateway of this kind that the flags define.
    NewGateway(String),
}

impl JobFlags {
    pub(super) fn proxy_id(&self) -> Option<&ConsulName> {
        self.proxy_id.as_ref()?.0.as_ref()
    }

    fn sidecar_for(&self) -> Option<&ConsulName> {
        self.sidecar_for.as_ref()?.0.as_ref()
    }

    /// An id may come from an inherited variable, and must not quietly win over the other flags.
    pub(super) fn check_selection(&self, proxy: &Registration) -> Result<(), Fault> {
        let behind = proxy.proxy.as_ref().map_or("", |details| &details.destination_service_id);
        let unmet = match (self.gateway.kind(), self.sidecar_for()) {
            (Some(kind), _) if kind != proxy.kind => format!("of the kind {kind}"),
            (_, Some(id)) if id.as_str() != behind => format!("a sidecar for {}", quote(id.as_str())),
            _ => return Ok(()),
        };
        Err(Fault::stalled(Reason::Conflict, format!("the proxy {} is not {unmet}", quote(&proxy.id)))
            .with_hint("Give only one of `--proxy-id` (CONNECT_PROXY_ID), `--sidecar-for` and `--gateway`"))
    }

    /// Returns `None` if there is only something to register.
    pub(super) fn selector(&self, spec: &ProxySpec) -> Result<Option<ProxySelector>, String> {
        let (gateway, sidecar_for) = (self.gateway.kind(), self.sidecar_for());
        if self.gateway.expose_servers && !(self.gateway.register && gateway.as_deref() == Some("mesh-gateway")) {
            return Err("--expose-servers goes with --gateway mesh and --register".into());
        }
        let in_files: Vec<_> = spec.services.iter().filter_map(Service::proxy_id).collect();
        Ok(Some(match (gateway, sidecar_for, self.proxy_id()) {
            (Some(_), Some(_), _) => return Err("give --gateway or --sidecar-for, not both".into()),
            (Some(kind), ..) if self.gateway.register => ProxySelector::NewGateway(kind),
            _ if self.gateway.register => {
                return Err("--register goes with --gateway; a FILE is always registered".into());
            }
            (_, _, Some(id)) => ProxySelector::Id(id.to_string()),
            (Some(kind), ..) => ProxySelector::Gateway(kind),
            (_, Some(id), _) => ProxySelector::SidecarOf(id.to_string()),
            _ if spec.proxy_id.is_none() && in_files.len() > 1 => {
                let ids = one_line(&in_files.join(", "), LINE_LIMIT);
                return Err(format!("set --proxy-id to say which proxy gets the bootstrap: {ids}"));
            }
            _ => match spec.bootstrapped() {
                Some(id) => ProxySelector::Id(id),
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

    pub(super) fn is_selected(&self, selector: &ProxySelector, found: &Registration) -> bool {
        match selector {
            ProxySelector::Id(id) => found.id == *id,
            ProxySelector::SidecarOf(id) => {
                found.proxy.as_ref().is_some_and(|proxy| proxy.destination_service_id == *id)
            }
            ProxySelector::Gateway(kind) | ProxySelector::NewGateway(kind) => {
                found.kind == *kind && self.gateway.service.as_ref().is_none_or(|name| found.name == name.as_str())
            }
        }
    }

    /// Finds the id of a proxy that this run does not register.
    pub(super) async fn find(&self, consul: &Consul, selector: &ProxySelector) -> Result<String, Fault> {
        let (what, usual_id) = match selector {
            ProxySelector::Id(id) => return Ok(id.clone()),
            ProxySelector::SidecarOf(id) => (format!("sidecar for {}", quote(id)), format!("{id}-sidecar-proxy")),
            ProxySelector::Gateway(kind) | ProxySelector::NewGateway(kind) => {
                (kind.clone(), self.gateway.service.as_ref().map_or(kind.clone(), ToString::to_string))
            }
        };
        let visible = consul.visible_services().await?;
        let ids =
            Vec::from_iter(visible.into_iter().filter(|found| self.is_selected(selector, found)).map(|found| found.id));
        match &ids[..] {
            [id] => Ok(id.clone()),
            [] => {
                // A list hides what the token may not read. Asking by id is refused instead.
                consul.service(&usual_id, &usual_id).await?;
                let problem = format!("the agent has no {what} that this token can read");
                Err(Fault::awaited(Reason::ProxyNotRegistered, problem)
                    .with_hint("Register it, give the token service:read on it, or name it with `--proxy-id`"))
            }
            _ => {
                Err(Fault::stalled(Reason::Conflict, format!("the agent has more than one {what}: {}", ids.join(", ")))
                    .with_hint("Name one with `--proxy-id`, or deregister those that are left over"))
            }
        }
    }
}

/// Explains why the catalog shows no proxy `id` on `node`. The catalog hides what the token may not read.
pub(super) async fn not_in_catalog(consul: &Consul, node: &str, id: &str) -> Fault {
    let read_node = Permission::Other { resource: "node".into(), access: "read".into(), name: Some(node.into()) };
    if let Ok(Some(lacking)) = consul.lacking(&[read_node.within(consul.tenancy())]).await
        && !lacking.is_empty()
    {
        return denied(&lacking, &lacking, consul.token().await.is_ok_and(|token| token.is_some()));
    }
    let problem =
        format!("the catalog has no service {} on the node {} that this token can read", quote(id), quote(node));
    Fault::awaited(Reason::ProxyNotRegistered, problem)
        .with_hint("Correct `--node-name` or `--proxy-id`. For a proxy of this agent's, leave `--node-name` out")
}
