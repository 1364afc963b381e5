//! What is registered with the Consul agent, and what should be.

pub(crate) mod drift;
