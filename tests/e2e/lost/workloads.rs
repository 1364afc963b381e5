//! Workloads that must go on running.
