//! The planner's output. A step's text goes into the log.

use std::fmt;

use pillion_consul::ConfigEntry;
use pillion_consul_config::marks::OwnedEntry;
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Stamp};

use crate::change::Change;

#[derive(Debug, PartialEq)]
pub(crate) enum Step {
    /// Ends the pass and leaves the resource alone, since Consul shows this message and the record is older.
    ReportRewind(Stamp),
    RecordOwnership(Vec<OwnedEntry>),
    /// Waits for the rate limit. It is alone in its round, so that the writes after it rest on a fresh read and lease.
    Wait {
        writes: u32,
    },
    /// Waits until messages stop coming, since one of them may close what this resource is about to open.
    Settle,
    /// The first operation of a round counts the `writes` of all against the rate limit, unless a wait has done so.
    Run {
        operation: Operation,
        writes: u32,
    },
    /// Runs an operation that Consul should refuse for this cause.
    Try(Operation, Fault),
    Stage(Change),
    Resume,
}

/// One call that changes an entry, or has Consul judge one.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Operation {
    Write(ConfigEntry),
    Delete(ConfigEntry),
    /// Has Consul judge the entry by itself.
    Check(ConfigEntry),
    SetProtocol(ConfigEntry),
    /// Deletes defaults that were made for a protocol, unless Consul says that something needs them.
    DeleteDefaults(ConfigEntry),
    /// Gives an entry the marks of the resource that declares it now, so that it is never absent.
    HandOver(ConfigEntry),
    /// Writes an API gateway or a route unchanged, so that Consul judges it again.
    Prompt(ConfigEntry),
}

impl Operation {
    pub(crate) fn entry(&self) -> &ConfigEntry {
        match self {
            Self::Write(entry) | Self::Check(entry) | Self::SetProtocol(entry) => entry,
            Self::Delete(entry) | Self::DeleteDefaults(entry) | Self::HandOver(entry) | Self::Prompt(entry) => entry,
        }
    }

    pub(crate) fn is_deletion(&self) -> bool {
        matches!(self, Self::Delete(_) | Self::DeleteDefaults(_))
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::ReportRewind(_) => "report that Consul shows a newer message",
            Self::RecordOwnership(_) => "store which entries are its own",
            Self::Wait { .. } => "wait for the rate limit",
            Self::Settle => "wait for the messages that were sent with it",
            Self::Stage(_) => "carry out a staged change",
            Self::Resume => "go on with a staged change",
            Self::Run { operation, .. } | Self::Try(operation, _) => return operation.fmt(f),
        })
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = match self {
            Self::Write(_) => "write the entry",
            Self::Delete(_) => "delete the entry",
            Self::Check(_) => "have Consul check the entry",
            Self::SetProtocol(_) => "set the protocol of",
            Self::DeleteDefaults(_) => "delete the defaults of",
            Self::HandOver(_) => "hand over the entry",
            Self::Prompt(_) => "have Consul look again at the entry",
        };
        write!(f, "{words} {}{}", quote(&self.entry().name), self.entry().tenancy)
    }
}
