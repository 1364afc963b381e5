//! What one round of a pass has read, and the values that the service stores. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use pillion_consul::GrpcEndpoint;
use pillion_envoy::relay;
use pillion_schemas::kinds::proxy::{ProxyResult, ProxySpec, Registration, XdsAddress};
use pillion_schemas::{Fault, SecretName, Warning};
use serde::{Deserialize, Serialize};

use crate::ports::{PortUsage, ServiceAddress};
use crate::registration::desired::{DesiredService, is_owned_by, secret_of};
use crate::registration::drift::drift;

/// What is stored about one registration, because neither its spec nor the agent can tell it later.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Assignment {
    /// Consul chose this port for a sidecar that names none.
    pub(super) port: Option<u16>,
    /// This is the [digest](crate::registration::drift::Drift::additions) of the defaults that Consul merged in.
    pub(super) additions: Option<String>,
    /// This secret made the registration. A deletion needs it if the resource's record is lost.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) secret: Option<SecretName>,
    /// Registering ends an operator's maintenance, so its reason is kept here until the maintenance is put back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) maintenance: Option<String>,
}

pub(crate) type Assignments = BTreeMap<String, Assignment>;

/// What is stored about a registration from before it is deregistered until it has stayed away.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Removal {
    pub(super) name: String,
    /// This secret made the registration.
    pub(super) secret: Option<SecretName>,
    pub(super) is_proxy: bool,
}

pub(crate) type Removals = BTreeMap<String, Removal>;

pub(super) type Registrations = BTreeMap<String, Registration>;

/// All that the planner knows about one resource. Maps and sets go by identity.
#[derive(Default)]
pub(crate) struct Seen {
    pub(super) resource: String,
    /// The spec wants these identities again, while their removals are still stored.
    pub(super) removals_to_cancel: BTreeSet<String>,
    pub(super) are_assignments_damaged: bool,
    pub(super) assignments: Assignments,
    /// These proxies were removed, and the agent may be about to bring them back.
    pub(super) unconfirmed_removals: Removals,
    pub(super) desired: Vec<DesiredService>,
    /// The agent holds these, of the identities that matter to the resource.
    pub(super) registered: Registrations,
    /// The round before this one registered these.
    pub(super) just_registered: BTreeSet<String>,
    pub(super) ports: BTreeMap<String, PortUsage>,
    /// A service could be on one of those ports without being listed for our tokens.
    pub(super) may_miss_occupants: bool,
    /// The other listeners of the proxy that gets the bootstrap are checked once it is registered.
    pub(super) listener_check: Option<Result<Vec<Warning>, Fault>>,
    /// The gRPC port was found here, for this `xds_address` in the spec. A step caches it for the next round.
    pub(super) endpoint: Option<(Option<XdsAddress>, GrpcEndpoint)>,
    pub(super) path: PathBuf,
    pub(super) file: Option<Vec<u8>>,
    /// The bootstrap is rendered only once the registrations are right.
    pub(super) bootstrap: Option<RenderedBootstrap>,
    pub(super) relay: Option<SeenRelay>,
    pub(super) traffic_warnings: Vec<Warning>,
}

#[derive(Default)]
pub(super) struct SeenRelay {
    /// The relay goes by this spec. There is none unless it listens on a socket that is as it made it.
    pub(super) spec: Option<Arc<ProxySpec>>,
    /// The relay has been told to take up the credentials with this digest.
    pub(super) renewed_for: Option<String>,
    pub(super) state: relay::State,
    /// The Envoy that the state is of runs from an older bootstrap.
    pub(super) is_envoy_outdated: bool,
    pub(super) has_lost_its_envoy: bool,
}

#[derive(Default)]
pub(super) struct RenderedBootstrap {
    pub(super) text: String,
    /// The planner adds the file's path and hash to this result.
    pub(super) result: ProxyResult,
    pub(super) warnings: Vec<Warning>,
    /// The probe has got in with the token, address and TLS that have this digest.
    pub(super) credentials: String,
    pub(super) may_be_silent: bool,
}

impl Seen {
    pub(super) fn socket(&self) -> PathBuf {
        self.path.with_file_name(ProxySpec::RELAY_SOCKET)
    }

    pub(super) fn expected(&self) -> impl Iterator<Item = (String, &Registration)> {
        self.desired.iter().flat_map(DesiredService::by_identity)
    }

    /// Lists the resource's registrations that are no longer desired. A namespace that is not set and one that is may
    /// be the same, so Consul's answers are compared, and not the identities.
    pub(super) fn left_over(&self) -> Vec<(&String, &Registration)> {
        let kept = Vec::from_iter(self.expected().filter_map(|(identity, _)| self.registered.get(&identity)));
        let owned = self.registered.iter().filter(|(_, found)| is_owned_by(&self.resource, found));
        owned.filter(|(_, found)| !kept.iter().any(|one| one.is_same_as(found))).collect()
    }

    /// Works out the assignments that should be stored for what is registered now.
    pub(super) fn current_assignments(&self) -> Assignments {
        let mut all = Assignments::new();
        for (identity, expected) in self.expected() {
            let Some(found) = self.registered.get(&identity) else { continue };
            let is_chosen = expected.port == 0 && ServiceAddress::of_proxy(found, found.port).is_some();
            let port = if is_chosen { found.port.try_into().ok() } else { None };
            let additions = drift(expected, found).additions;
            let assignment = Assignment { port, additions, secret: secret_of(found), maintenance: None };
            if assignment != Assignment::default() || !found.kind.is_empty() {
                all.insert(identity, assignment);
            }
        }
        all
    }

    /// Returns the port that a desired proxy names, or else the one that it has or had, or else 0.
    pub(super) fn port_of(&self, identity: &str, expected: &Registration) -> i64 {
        match self.registered.get(identity) {
            _ if expected.port != 0 => expected.port,
            Some(found) => found.port,
            None => self.assignments.get(identity).and_then(|earlier| earlier.port).unwrap_or(0).into(),
        }
    }
}
