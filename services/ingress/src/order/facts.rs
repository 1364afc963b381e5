//! The part of an entry that other entries rest on, or that rests on them.

use std::sync::Arc;

use pillion_consul::ConfigEntry;
use pillion_consul_config::defaults::SERVICE_DEFAULTS;
use pillion_consul_config::fields::{items, text};
use pillion_consul_config::{Address, EntryId, essentials};
use pillion_schemas::digest;
use pillion_schemas::kinds::entry::EntryKind;
use pillion_schemas::kinds::{Tenancy, field};
use serde_json::Value;

pub(crate) const TCP: &str = "tcp";

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Facts {
    /// These are a service's defaults, or the proxy-defaults.
    Defaults(Defaults),
    Mesh {
        allows_permissive: bool,
    },
    /// A router or a splitter leads to these.
    Routing(Vec<Target>),
    Resolver(Box<Resolver>),
    Intentions(Box<Intentions>),
    /// An ingress gateway has each of these services behind a listener with that protocol.
    Ingress(Vec<(EntryId, String)>),
    /// A terminating gateway serves these, or they are exported to peers.
    Services(Vec<EntryId>),
    ApiGateway(Vec<Listener>),
    /// Consul has bound each of these routes to the listener of that name.
    Bound(Vec<(EntryId, String)>),
    Route(Box<Route>),
    Other,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Defaults {
    pub(crate) protocol: Option<String>,
    /// Whether connections without mutual TLS are taken, if the entry says.
    pub(crate) is_permissive: Option<bool>,
    pub(crate) has_external_sni: bool,
}

/// Where requests are sent. A text that is empty changes nothing.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Target {
    pub(crate) service: EntryId,
    pub(crate) subset: String,
    pub(crate) datacenter: String,
    pub(crate) is_in_peer: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Resolver {
    pub(crate) subsets: Vec<String>,
    pub(crate) default_subset: String,
    pub(crate) redirect: Option<Target>,
    /// Each target is for one subset, or for `*`.
    pub(crate) failover: Vec<(String, Target)>,
    pub(crate) sameness_groups: Vec<EntryId>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Intentions {
    pub(crate) sources: Vec<(Source, Rule)>,
    /// This is the digest of a JWT requirement for all sources.
    pub(crate) jwt: Option<u64>,
    pub(crate) providers: Vec<EntryId>,
    pub(crate) sameness_groups: Vec<EntryId>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Source {
    pub(crate) service: EntryId,
    /// This names a peer or a sameness group, and is empty for a service of our own.
    pub(crate) origin: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Rule {
    Allow,
    Deny,
    /// This is the digest of the HTTP permissions.
    Http(u64),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Listener {
    pub(crate) name: String,
    pub(crate) protocol: String,
    pub(crate) hostname: String,
    pub(crate) certificates: Vec<EntryId>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Route {
    pub(crate) services: Vec<EntryId>,
    /// These are the services that share a rule with another.
    pub(crate) weighted: Vec<EntryId>,
    /// Each parent is a gateway and the name of a listener, which is empty for all that fit.
    pub(crate) parents: Vec<(EntryId, String)>,
    pub(crate) hostnames: Vec<String>,
}

impl Facts {
    pub(crate) fn of(id: &EntryId, entry: &ConfigEntry) -> Self {
        let (top, names) = (Value::from(essentials(entry)), Names::within(id));
        let all = |key| items(top.get(key));
        match id.kind {
            EntryKind::Mesh => Self::Mesh { allows_permissive: top["AllowEnablingPermissiveMutualTLS"] == true },
            EntryKind::ProxyDefaults | EntryKind::ServiceDefaults => Self::Defaults(defaults(&top)),
            EntryKind::Router => {
                Self::Routing(all("Routes").map(|route| names.target(&route["Destination"])).collect())
            }
            EntryKind::Splitter => Self::Routing(all("Splits").map(|split| names.target(split)).collect()),
            EntryKind::Resolver => Self::Resolver(names.resolver(&top).into()),
            EntryKind::Intentions => Self::Intentions(names.intentions(&top).into()),
            EntryKind::IngressGateway => Self::Ingress(all("Listeners").flat_map(|one| names.behind(one)).collect()),
            EntryKind::TerminatingGateway => Self::Services(all("Services").map(|one| names.service(one)).collect()),
            EntryKind::ExportedServices => {
                let has_peer = |one: &&Value| items(one.get("Consumers")).any(|to| !text(to, "Peer").is_empty());
                Self::Services(all("Services").filter(has_peer).map(|one| names.service(one)).collect())
            }
            EntryKind::ApiGateway => Self::ApiGateway(all("Listeners").map(|one| names.listener(one)).collect()),
            EntryKind::BoundApiGateway => Self::Bound(all("Listeners").flat_map(|one| names.bound(one)).collect()),
            EntryKind::HttpRoute | EntryKind::TcpRoute => Self::Route(names.route(&top).into()),
            _ => Self::Other,
        }
    }

    pub(crate) fn defaults(facts: Option<Arc<Self>>) -> Option<Defaults> {
        match facts.as_deref() {
            Some(Self::Defaults(defaults)) => Some(defaults.clone()),
            _ => None,
        }
    }

    /// Lists the services and the entries that this one names.
    pub(crate) fn links(&self) -> Vec<&EntryId> {
        match self {
            Self::Routing(targets) => targets.iter().map(|target| &target.service).collect(),
            Self::Resolver(resolver) => {
                resolver.targets().map(|target| &target.service).chain(&resolver.sameness_groups).collect()
            }
            Self::Intentions(intentions) => intentions.providers.iter().chain(&intentions.sameness_groups).collect(),
            Self::Ingress(routes) => routes.iter().map(|(service, _)| service).collect(),
            Self::Services(services) => services.iter().collect(),
            Self::ApiGateway(listeners) => listeners.iter().flat_map(|listener| &listener.certificates).collect(),
            Self::Route(route) => route.services.iter().chain(route.parents.iter().map(|(id, _)| id)).collect(),
            Self::Defaults(_) | Self::Mesh { .. } | Self::Bound(_) | Self::Other => Vec::new(),
        }
    }
}

impl Resolver {
    pub(crate) fn targets(&self) -> impl Iterator<Item = &Target> {
        self.redirect.iter().chain(self.failover.iter().map(|(_, target)| target))
    }
}

impl Intentions {
    pub(crate) fn first_http_source(&self) -> Option<&Source> {
        self.sources.iter().find(|(_, rule)| matches!(rule, Rule::Http(_))).map(|(source, _)| source)
    }
}

fn defaults(top: &Value) -> Defaults {
    let shared = top["Config"].as_object().and_then(|config| field(config, "protocol"));
    let protocol = top.get("Protocol").or(shared).and_then(Value::as_str).filter(|name| !name.is_empty());
    Defaults {
        protocol: protocol.map(str::to_lowercase),
        is_permissive: top.get("MutualTLSMode").map(|mode| mode == "permissive"),
        has_external_sni: top.get("ExternalSNI").is_some(),
    }
}

/// A subset's, a protocol's or a listener's name is copied for each item of a list, so only so much of it is kept.
fn short(name: &str) -> String {
    name[..name.floor_char_boundary(512)].into()
}

fn digest_of(value: &Value) -> u64 {
    digest(value.to_string().as_bytes())
}

/// Turns the names in one entry into ids. What names no namespace or partition is in the entry's.
pub(crate) struct Names(Address);

impl Names {
    pub(crate) fn within(id: &EntryId) -> Self {
        Self(id.address())
    }

    fn id(&self, kind: &str, block: &Value, name: &str) -> EntryId {
        EntryId::new(kind, &block.as_object().map(Tenancy::of).unwrap_or_default().or(&self.0.tenancy), name)
    }

    pub(crate) fn service(&self, block: &Value) -> EntryId {
        self.id(SERVICE_DEFAULTS, block, text(block, "Name"))
    }

    pub(crate) fn source(&self, block: &Value) -> Source {
        Source { service: self.service(block), origin: [text(block, "Peer"), text(block, "SamenessGroup")].concat() }
    }

    fn reference(&self, block: &Value, usual: EntryKind) -> EntryId {
        self.id(block["Kind"].as_str().unwrap_or(usual.name()), block, text(block, "Name"))
    }

    fn target(&self, block: &Value) -> Target {
        Target {
            service: self.id(SERVICE_DEFAULTS, block, block["Service"].as_str().unwrap_or(&self.0.name)),
            subset: short(text(block, "ServiceSubset")),
            datacenter: text(block, "Datacenter").into(),
            is_in_peer: block.get("Peer").is_some(),
        }
    }

    fn sameness_groups<'a>(&self, blocks: impl Iterator<Item = &'a Value>) -> Vec<EntryId> {
        let names = blocks.filter_map(|block| block["SamenessGroup"].as_str());
        names.map(|name| self.id(EntryKind::SamenessGroup.name(), &Value::Null, name)).collect()
    }

    fn resolver(&self, top: &Value) -> Resolver {
        let pairs = |key: &str| top[key].as_object().into_iter().flatten();
        let mut failover = Vec::new();
        for (subset, block) in pairs("Failover") {
            let datacenters = items(block.get("Datacenters")).filter_map(Value::as_str);
            let own = self.target(block);
            let in_datacenter = |datacenter: &str| Target {
                service: own.service.clone(),
                subset: own.subset.clone(),
                datacenter: datacenter.into(),
                is_in_peer: own.is_in_peer,
            };
            let mut targets = Vec::from_iter(datacenters.map(in_datacenter));
            targets.extend(items(block.get("Targets")).map(|target| self.target(target)));
            if targets.is_empty() {
                targets.push(own);
            }
            failover.extend(targets.into_iter().map(|target| (short(subset), target)));
        }
        Resolver {
            subsets: pairs("Subsets").map(|(name, _)| short(name)).collect(),
            default_subset: short(text(top, "DefaultSubset")),
            redirect: top.get("Redirect").map(|redirect| self.target(redirect)),
            failover,
            sameness_groups: self.sameness_groups(pairs("Failover").map(|(_, block)| block).chain(top.get("Redirect"))),
        }
    }

    fn intentions(&self, top: &Value) -> Intentions {
        // Consul sorts them in its own way.
        let mut sorted = Vec::from_iter(items(top.get("Sources")));
        sorted.sort_by_cached_key(|source| self.source(source));
        let sources = || sorted.iter().copied();
        let rule = |source: &Value| match source.get("Permissions") {
            Some(permissions) => Rule::Http(digest_of(permissions)),
            None if source["Action"] == "allow" => Rule::Allow,
            None => Rule::Deny,
        };
        let with_jwt = sources().flat_map(|source| items(source.get("Permissions"))).chain([top]);
        let providers = with_jwt.flat_map(|block| items(block["JWT"].get("Providers")));
        Intentions {
            sources: sources().map(|source| (self.source(source), rule(source))).collect(),
            jwt: top.get("JWT").map(digest_of),
            providers: providers.map(|provider| self.reference(provider, EntryKind::JwtProvider)).collect(),
            sameness_groups: self.sameness_groups(sources()),
        }
    }

    fn behind(&self, listener: &Value) -> Vec<(EntryId, String)> {
        let protocol = listener["Protocol"].as_str().unwrap_or(TCP);
        items(listener.get("Services")).map(|service| (self.service(service), short(protocol))).collect()
    }

    fn listener(&self, block: &Value) -> Listener {
        let certificates = items(block["TLS"].get("Certificates"));
        Listener {
            name: short(text(block, "Name")),
            protocol: text(block, "Protocol").into(),
            hostname: text(block, "Hostname").into(),
            certificates: certificates.map(|one| self.reference(one, EntryKind::InlineCertificate)).collect(),
        }
    }

    fn bound(&self, listener: &Value) -> Vec<(EntryId, String)> {
        let routes = items(listener.get("Routes"));
        routes.map(|route| (self.reference(route, EntryKind::HttpRoute), short(text(listener, "Name")))).collect()
    }

    fn route(&self, top: &Value) -> Route {
        let services = items(top.get("Rules")).chain([top]).flat_map(|block| items(block.get("Services")));
        let parent = |one: &Value| (self.reference(one, EntryKind::ApiGateway), short(text(one, "SectionName")));
        let shared = items(top.get("Rules")).filter(|rule| items(rule.get("Services")).count() > 1);
        Route {
            services: services.map(|service| self.service(service)).collect(),
            weighted: shared.flat_map(|rule| items(rule.get("Services"))).map(|one| self.service(one)).collect(),
            parents: items(top.get("Parents")).map(parent).collect(),
            hostnames: items(top.get("Hostnames")).filter_map(Value::as_str).map(Into::into).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_name_is_not_copied_whole_for_each_item_of_a_list() {
        let long = "a".repeat(100_000);
        let failover = serde_json::json!({&long: {"ServiceSubset": long, "Datacenters": ["dc2", "dc3"]}});
        let fields = [("Failover".into(), failover)].into_iter().collect();
        let entry = ConfigEntry { kind: EntryKind::Resolver.name().into(), fields, ..ConfigEntry::default() };
        let Facts::Resolver(resolver) = Facts::of(&EntryId::of(&entry), &entry) else { panic!() };
        let lengths = resolver.failover.iter().map(|(subset, target)| (subset.len(), target.subset.len()));
        assert_eq!(Vec::from_iter(lengths), [(512, 512); 2]);
    }
}
