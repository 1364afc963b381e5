//! The faults that many modules report, and the choice of one for the status.

use pillion_schemas::{Fault, Reason, Severity};

/// The group waits for a child resource, or for its own next step.
pub(crate) fn pending(message: impl AsRef<str>) -> Fault {
    Fault::passing(Reason::PartPending, message)
}

pub(crate) fn driver_error(message: impl AsRef<str>) -> Fault {
    Fault::stalled(Reason::DriverError, message)
}

pub(crate) fn network_error(message: impl AsRef<str>) -> Fault {
    Fault::stalled(Reason::NetworkError, message)
}

/// A fault that someone has to act on says more than one that is only waiting for that.
pub(crate) fn most_severe(faults: Vec<Fault>) -> Option<Fault> {
    faults.into_iter().min_by_key(|fault| (fault.severity != Severity::Stalled, fault.reason == Reason::PartPending))
}
