//! The fakes that both the simulation and the test kit use.
#![doc(hidden)]

pub mod fake_consul;
pub mod fake_csi;
