//! One module for each [`crate::Check`]. `allocations` and `scheduling` hold the judgements that `jobs` makes.

mod allocations;
pub(crate) mod bootstraps;
pub(crate) mod credentials;
pub(crate) mod entries;
pub(crate) mod envoy;
pub(crate) mod jobs;
pub(crate) mod pause;
pub(crate) mod registrations;
mod scheduling;
pub(crate) mod upstreams;
pub(crate) mod volumes;

use std::time::{Duration, SystemTime};

/// A time that is still to come is from a clock ahead of this one, and counts as now.
fn is_within(grace: Duration, time: SystemTime) -> bool {
    time.elapsed().unwrap_or_default() < grace
}
