//! Why a set of entries does not fit together, and how that is put into words.

use std::fmt;

use pillion_consul_config::EntryId;
use pillion_schemas::kinds::entry::EntryKind;
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Problem {
    /// The entry that would be broken.
    pub(crate) subject: EntryId,
    pub(crate) cause: Cause,
    /// The entries that the problem rests on, whether they exist or not.
    pub(crate) involved: Vec<EntryId>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Cause {
    Protocol {
        service: EntryId,
        has: String,
        needs: String,
    },
    /// `source` is the first whose intention has HTTP permissions.
    HttpPermissions {
        service: EntryId,
        has: String,
        source: EntryId,
    },
    Subset {
        service: EntryId,
        subset: String,
    },
    Loop,
    ExternalSni(EntryId),
    /// The subject leads to this service, whose discovery chain has a problem of its own.
    BrokenChain(EntryId),
    Missing(EntryId),
    /// This service shares a route's rule and has a splitter too. Consul then makes no configuration for the whole gateway.
    SplitTwice(EntryId),
    /// An ingress gateway and a terminating one have the same name.
    Clash(EntryId),
    PermissiveForbidden,
    /// This service is exported to a peer, and its requests would go somewhere else than before, or further than they may.
    Exported(EntryId),
    /// Requests would get through to this service that neither the present state nor the declared one allows.
    Opens(EntryId),
}

/// What makes a problem a reason not to make a change.
#[derive(PartialEq)]
pub(super) enum Force {
    /// Consul refuses the change, or we do.
    Refused,
    /// Consul takes the change, and then something that worked stops.
    Breaks,
    /// The same, even for a new entry: what stops is beside it.
    BreaksOthers,
    /// The change is only better made later.
    Premature,
}

impl Problem {
    pub(super) fn force(&self) -> Force {
        match &self.cause {
            Cause::Opens(_) => Force::Refused,
            Cause::SplitTwice(_) => Force::BreaksOthers,
            Cause::Missing(id) if matches!(id.kind, EntryKind::ApiGateway | EntryKind::SamenessGroup) => {
                Force::Premature
            }
            _ if self.subject.kind.is_route() || self.subject.kind == EntryKind::ApiGateway => Force::Breaks,
            _ => Force::Refused,
        }
    }

    /// Tells whether Consul would refuse the change by itself, so that trying does no harm.
    pub(super) fn is_consuls(&self) -> bool {
        self.force() == Force::Refused && !matches!(self.cause, Cause::Opens(_))
    }

    pub(super) fn is_same(&self, other: &Self) -> bool {
        self.subject == other.subject && self.cause == other.cause
    }

    pub(crate) fn service(&self) -> Option<&EntryId> {
        match &self.cause {
            Cause::Protocol { service, .. }
            | Cause::HttpPermissions { service, .. }
            | Cause::Subset { service, .. } => Some(service),
            Cause::ExternalSni(service) | Cause::BrokenChain(service) | Cause::SplitTwice(service) => Some(service),
            Cause::Exported(service) | Cause::Opens(service) => Some(service),
            Cause::Loop | Cause::Missing(_) | Cause::Clash(_) | Cause::PermissiveForbidden => None,
        }
    }

    /// The entry that mends the problem may be on its way, as when files are applied together.
    pub(crate) fn fault(&self) -> Fault {
        let is_protocol = matches!(self.cause, Cause::Protocol { .. } | Cause::HttpPermissions { .. });
        Fault::awaited(if is_protocol { Reason::ProtocolMismatch } else { Reason::EntryBlocked }, self.to_string())
    }

    /// `is` tells whether the problem is there now, or would come with a change.
    pub(crate) fn describe(&self, is: &str) -> String {
        let (subject, service) = (&self.subject, self.service().map(EntryId::quoted).unwrap_or_default());
        match &self.cause {
            Cause::Protocol { has, needs, .. } if subject.kind == EntryKind::IngressGateway => {
                format!("{service} {is} {has}, and the gateway {} has it behind {needs}", subject.quoted())
            }
            Cause::Protocol { has, needs, .. } => format!("{service} {is} {has}, and {subject} needs {needs}"),
            Cause::HttpPermissions { has, source, .. } => {
                format!("{service} {is} {has}, and the intention from {} to it has HTTP permissions", source.quoted())
            }
            Cause::Subset { subset, .. } => {
                format!("{subject} needs the subset {} in the service-resolver {service}", quote(subset))
            }
            Cause::Loop => format!("{subject} would send requests round in a circle"),
            Cause::ExternalSni(_) => format!("{service} would have an `ExternalSNI`, which {subject} cannot go with"),
            Cause::BrokenChain(_) => format!("{subject} leads to {service}, whose routing would not work"),
            Cause::Missing(needed) => format!("{subject} needs {needed}"),
            Cause::SplitTwice(_) => format!(
                "{service} {is} split both by its service-splitter and by a rule of {subject}, which stops the whole gateway; give it a rule of its own"
            ),
            Cause::Clash(other) => format!("{subject} cannot have the same name as {other}"),
            Cause::PermissiveForbidden => {
                format!("{subject} needs `AllowEnablingPermissiveMutualTLS` in the mesh entry")
            }
            Cause::Exported(_) => format!("{service} is exported to a peer, so its requests cannot be sent there"),
            Cause::Opens(_) => format!("requests would get through to {service} that are denied before and after"),
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.describe("would be"))
    }
}
