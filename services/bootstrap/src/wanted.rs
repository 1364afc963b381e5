//! A spec's services as they are to be registered: where, with which marks, and what the agent should then hold. No I/O.

use pillion_consul::{Need, Permission};
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::proxy::{ProxySpec, Registration, Service};
use pillion_schemas::{Invalid, Key, SecretName};
use pillion_sys::sha256;
use secrecy::{ExposeSecret, SecretString};

pub(crate) const RESOURCE: &str = "pillion-resource";
/// The hash of the definition and its token. It covers what the agent never shows, such as a check's URL.
const DEFINITION: &str = "pillion-definition";
/// The name of the secret that registered it. The token of a later spec may have no right to remove it.
const SECRET: &str = "pillion-secret";

pub(crate) struct Wanted {
    /// The definition as it is sent.
    pub(crate) marked: Service,
    pub(crate) tenancy: Tenancy,
    expected: Vec<Registration>,
}

pub(crate) fn secret_of(found: &Registration) -> Option<SecretName> {
    found.meta(SECRET)?.parse().ok()
}

/// `fallback` is the program's own setting.
pub(crate) fn tenancy_of(service: &Service, spec: &ProxySpec, fallback: &Tenancy) -> Tenancy {
    service.tenancy().or(&spec.tenancy()).or(fallback)
}

/// Where the proxy `id` is, whether or not the spec registers it.
pub(crate) fn tenancy_of_proxy(id: &str, spec: &ProxySpec, fallback: &Tenancy) -> Tenancy {
    let own = spec.services.iter().find(|service| service.ids().any(|known| known == id));
    tenancy_of(own.unwrap_or(&Service::default()), spec, fallback)
}

impl Wanted {
    /// With no marks, as `once` registers it.
    pub(crate) fn new(service: Service, tenancy: Tenancy) -> Result<Self, Invalid> {
        Ok(Self { expected: service.registrations()?, marked: service, tenancy })
    }

    /// With the marks of the resource `key`, on each service and on its sidecar.
    pub(crate) fn of_resource(
        key: &Key,
        spec: &ProxySpec,
        fallback: &Tenancy,
        token: Option<&SecretString>,
    ) -> Result<Vec<Self>, Invalid> {
        // The agent keeps the catalog current with the token that registered the service, so a new one registers again.
        let token = token.map_or("", ExposeSecret::expose_secret);
        let mark = |service: &Service| {
            let definition = sha256(format!("{}{token}", serde_json::json!(service)).as_bytes());
            let secret = spec.token.as_ref().map(|name| (SECRET, name.as_str()));
            let marks = [(RESOURCE, key.name.as_str()), (DEFINITION, &definition[..32])].into_iter().chain(secret);
            let marks = marks.map(|(key, value)| (key.to_owned(), value.to_owned()));
            let mut marked = service.clone();
            marked.meta.extend(marks.clone());
            if let Some(sidecar) = marked.sidecar_mut() {
                // As in Consul, a sidecar with no Meta of its own takes the service's.
                if sidecar.meta.is_empty() {
                    sidecar.meta.clone_from(&service.meta);
                }
                sidecar.meta.extend(marks);
            }
            Self::new(marked, tenancy_of(service, spec, fallback))
        };
        spec.services.iter().map(mark).collect()
    }

    /// The service and any sidecar, each with its identity.
    pub(crate) fn parts(&self) -> impl Iterator<Item = (String, &Registration)> {
        self.expected.iter().map(|expected| (self.tenancy.qualify(&expected.id), expected))
    }

    /// What registering it takes of a token.
    pub(crate) fn needs(&self) -> impl Iterator<Item = Need> {
        let names = self.expected.iter().flat_map(|expected| [expected.service(), &expected.name]);
        names.map(|name| Permission::WriteService(name.into()).within(&self.tenancy))
    }
}
