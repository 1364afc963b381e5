//! What the fault suites need to know about each service.

mod consul;
mod csi;
mod node;
mod rollout;

use serde_json::Value;

pub use consul::{Bootstrap, Entry, Ingress, Resolver};
pub use csi::{Csi, CsiNode};
pub use node::Node;
pub use rollout::Rollout;

use crate::{Service, World};

/// The two forms that a subject's one resource takes. Going from one to the other should leave
/// something to clean up.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    First,
    Second,
}

#[expect(async_fn_in_trait, reason = "tests run on one thread")]
pub trait Subject: Sized {
    const KEY: &'static str;
    /// This is a field of the spec, and a misspelling of it.
    const MISSPELT: (&'static str, &'static str);
    /// How many changes in the world it takes to make the first form.
    const CHANGES: usize;
    /// The state that a tombstone ends in.
    const AFTER_DELETION: &'static str = "deleted";
    /// What a request that changes the world has in it, if it goes to Consul.
    const CONSUL_WRITE: Option<&'static str> = None;

    /// Starts the services, and all that the resource needs.
    async fn start(world: &mut World) -> Self;

    /// pillion's services. The first writes the statuses.
    fn services(&mut self) -> &mut [Service];

    fn spec(form: Form) -> Value;

    /// Whether the world is exactly as this form, or no resource, leaves it.
    async fn check(&self, world: &World, form: Option<Form>) -> Result<(), String>;

    /// Counts the changes to the world so far, from the requests that a proxy saw or from the steps in the service's
    /// log.
    fn changes(&self, world: &World) -> usize;

    /// Damages the first form in a way that a resync repairs, if the service has such a way.
    async fn drift(&self, _world: &World) {}
}

fn expect<T: PartialEq + std::fmt::Debug>(what: &str, found: T, wanted: T) -> Result<(), String> {
    if found == wanted { Ok(()) } else { Err(format!("{what}: found {found:?}, wanted {wanted:?}")) }
}
