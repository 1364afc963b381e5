//! The whole runtime in one process, on a fake bus and tokio's paused clock, where an hour passes at once.

mod harness;
mod lamp;
mod leases;
mod passes;
mod queue;
mod watches;
