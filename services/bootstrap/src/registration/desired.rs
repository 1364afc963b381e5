//! Works out how a spec's services are to be registered: where, and with which ownership marks. It does no I/O.

use std::collections::BTreeMap;

use pillion_consul::{Permission, ScopedPermission};
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::proxy::{ProxySpec, Registration, Service};
use pillion_schemas::{Invalid, Key, SecretName};
use pillion_sys::sha256;
use secrecy::{ExposeSecret, SecretString};

/// This key of a service's `Meta` names the `proxy` resource that owns it.
pub(crate) const RESOURCE_MARK: &str = "pillion-resource";
/// This mark hashes the definition and its token, and so covers what the agent never shows, such as a check's URL.
const DEFINITION_MARK: &str = "pillion-definition";
/// This mark names the secret that registered the service, since a later spec's token may have no right to remove it.
const SECRET_MARK: &str = "pillion-secret";
/// This mark tells proxies of one name apart when several nodes use one agent. It decides nothing else, and is no drift.
pub(crate) const NODE_MARK: &str = "pillion-node";
/// Consul allows this many keys in a `Meta`.
const MOST_META: usize = 64;

pub(crate) fn is_owned_by(resource: &str, found: &Registration) -> bool {
    found.meta(RESOURCE_MARK) == Some(resource)
}

pub(crate) fn is_from_another_node(node: &str, found: &Registration) -> bool {
    found.meta(NODE_MARK).is_some_and(|marked| marked != node)
}

pub(crate) fn secret_of(found: &Registration) -> Option<SecretName> {
    found.meta(SECRET_MARK)?.parse().ok()
}

/// A service's own namespace and partition win over its spec's, and those over the program's `fallback`.
pub(crate) fn tenancy_of(service: &Service, spec: &ProxySpec, fallback: &Tenancy) -> Tenancy {
    service.tenancy().or(&spec.tenancy()).or(fallback)
}

/// Finds the namespace and partition of the proxy `id`, whether or not the spec registers it.
pub(crate) fn tenancy_of_proxy(id: &str, spec: &ProxySpec, fallback: &Tenancy) -> Tenancy {
    let own = spec.services.iter().find(|service| service.ids().any(|known| known == id));
    tenancy_of(own.unwrap_or(&Service::default()), spec, fallback)
}

/// A definition as it is sent to the agent, with the registrations that the agent should then hold.
pub(crate) struct DesiredService {
    pub(crate) definition: Service,
    pub(crate) tenancy: Tenancy,
    pub(crate) expected: Vec<Registration>,
}

impl DesiredService {
    pub(crate) fn new(definition: Service, tenancy: Tenancy) -> Result<Self, Invalid> {
        Ok(Self { expected: definition.registrations()?, definition, tenancy })
    }

    /// Puts the marks of `resource` on each service of its spec, and on each sidecar.
    pub(crate) fn marked(
        resource: &Key,
        spec: &ProxySpec,
        fallback: &Tenancy,
        token: Option<&SecretString>,
    ) -> Result<Vec<Self>, Invalid> {
        // The agent keeps the catalog current with the token that registered the service, so a new one registers again.
        let token = token.map_or("", ExposeSecret::expose_secret);
        let mark = |service: &Service| {
            let digest = sha256(format!("{}{token}", serde_json::json!(service)).as_bytes());
            let secret = spec.token.as_ref().map(|name| (SECRET_MARK, name.as_str()));
            let marks = [(RESOURCE_MARK, resource.name.as_str()), (DEFINITION_MARK, &digest[..32])];
            let add_marks = |meta: &mut BTreeMap<String, String>| {
                meta.extend(marks.into_iter().chain(secret).map(|(key, value)| (key.into(), value.into())));
                if meta.len() < MOST_META {
                    meta.insert(NODE_MARK.into(), resource.scope.to_string());
                }
            };
            let mut marked = service.clone();
            add_marks(&mut marked.meta);
            if let Some(sidecar) = marked.sidecar_mut() {
                // As in Consul, a sidecar with no Meta of its own takes the service's.
                if sidecar.meta.is_empty() {
                    sidecar.meta.clone_from(&service.meta);
                }
                add_marks(&mut sidecar.meta);
            }
            Self::new(marked, tenancy_of(service, spec, fallback))
        };
        spec.services.iter().map(mark).collect()
    }

    pub(crate) fn by_identity(&self) -> impl Iterator<Item = (String, &Registration)> {
        self.expected.iter().map(|expected| (self.tenancy.qualify(&expected.id), expected))
    }

    pub(crate) fn needs(&self) -> impl Iterator<Item = ScopedPermission> {
        let names = self.expected.iter().flat_map(|expected| [expected.service(), &expected.name]);
        names.map(|name| Permission::WriteService(name.into()).within(&self.tenancy))
    }
}
