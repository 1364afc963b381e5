//! The planner's output. A step's text goes into the log.

use std::fmt;

use pillion_consul::ConfigEntry;
use pillion_consul_config::marks::OwnedEntry;
use pillion_schemas::kinds::ingress::ENTRY_KIND;
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Stamp};

use crate::store::RollbackState;

#[derive(Debug, PartialEq)]
pub(crate) enum Step {
    /// Ends the pass and leaves the resource alone, since Consul shows this message and the record is older.
    ReportRewind(Stamp),
    RecordOwnership(Vec<OwnedEntry>),
    ClearRollback,
    /// Ends the pass with a fault that was deferred until the services were back on their gateway.
    ReportFault(Fault),
    /// Waits for the rate limit. It is alone in its round, so that the writes after it rest on a fresh read and lease.
    Wait {
        writes: u32,
    },
    /// The first operation of a round counts the `writes` of all against the rate limit, unless a wait has done so.
    Run {
        operation: Operation,
        writes: u32,
    },
}

/// One move towards the spec.
#[derive(Debug, PartialEq)]
pub(crate) enum Operation {
    Write(ConfigEntry),
    Delete(ConfigEntry),
    /// Has Consul judge the gateway before any protocol is changed for it.
    Check(ConfigEntry),
    /// Writes defaults, unless a listener stands in the way. So any other obstacle shows before a service is taken off.
    OfferProtocol(ConfigEntry),
    SaveRollback(RollbackState),
    /// Writes the gateway without the services whose protocols are about to change.
    TakeOff(ConfigEntry),
    SetProtocol(ConfigEntry),
    PutBack(ConfigEntry),
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::ReportRewind(_) => "report that Consul shows a newer message",
            Self::RecordOwnership(_) => "store which entries are its own",
            Self::ClearRollback => "drop what it took to put the services back",
            Self::ReportFault(_) => "report why the services were put back",
            Self::Wait { .. } => "wait for the rate limit",
            Self::Run { operation, .. } => return operation.fmt(f),
        })
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (words, entry) = match self {
            Self::SaveRollback(_) => return f.write_str("store what it takes to put the services back"),
            Self::Write(entry) => ("write the entry", entry),
            Self::Delete(entry) if entry.kind == ENTRY_KIND => ("delete the entry", entry),
            Self::Delete(entry) => ("delete the defaults of", entry),
            Self::Check(entry) => ("have Consul check the entry", entry),
            Self::OfferProtocol(entry) => ("offer a new protocol for", entry),
            Self::TakeOff(entry) => ("take services off", entry),
            Self::SetProtocol(entry) => ("set the protocol of", entry),
            Self::PutBack(entry) => ("put services back on", entry),
        };
        write!(f, "{words} {}{}", quote(&entry.name), entry.tenancy)
    }
}
