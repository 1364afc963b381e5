//! One module for each command: its flags, a call into a library, and what it prints.

pub(crate) mod apply;
pub(crate) mod audit;
pub(crate) mod completions;
pub(crate) mod credentials;
pub(crate) mod delete;
pub(crate) mod dev;
pub(crate) mod diff;
pub(crate) mod doctor;
pub(crate) mod explain;
pub(crate) mod export;
pub(crate) mod gc;
pub(crate) mod get;
pub(crate) mod history;
pub(crate) mod image;
pub(crate) mod migrate;
pub(crate) mod node;
pub(crate) mod permissions;
pub(crate) mod rollback;
pub(crate) mod services;
pub(crate) mod setup;
pub(crate) mod status;
pub(crate) mod validate;
pub(crate) mod volume;

use pillion_bus::{Bus, NatsArgs};
use pillion_client::{Client, Notice};

use crate::output::{self, note};

async fn connect(nats: &NatsArgs) -> anyhow::Result<Client> {
    let client = Client::new(Bus::connect(nats, "pillion").await?, |notice| match notice {
        Notice::Text(text) => note(text),
        Notice::Progress { settled, total, status } => {
            note(format_args!("[{settled}/{total}] {}", output::status::line(status)))
        }
    });
    let author = std::env::var("PILLION_AUTHOR").or_else(|_| std::env::var("USER"));
    Ok(client.signed(&author.unwrap_or_default()))
}
