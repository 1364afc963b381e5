//! The HTTP layer under the Consul and Nomad clients, whose APIs have the same form.
//!
//! Start at [`Client::send`], which takes a [`Request`]. What a refusal means is left to each product's own crate.
#![doc(hidden)]

mod address;
mod client;
pub mod in_memory;
mod request;

pub use address::Address;
pub use client::{Client, Response, SendError, redacted, secret_header};
pub use request::Request;
