//! Lets a current Envoy, which speaks delta xDS v3, be driven by a Consul that speaks state-of-the-world xDS v2.
//!
//! The translator holds no policy. Consul judges each token and intention, and supplies every certificate and
//! endpoint. Its gRPC statuses pass through, and so does its silence. Neither side of the translator speaks TLS.
//!
//! `server` takes the gRPC calls, `session` keeps the state of one stream, and `resources` rewrites what Consul sends.

mod resources;
mod server;
mod session;
mod wire;

pub use server::XdsTranslator;
