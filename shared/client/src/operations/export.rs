//! Which stored messages `export` can give back as files.

use pillion_schemas::{State, decode};
use serde_json::Value;

use super::owners::owner_of;
use crate::text::words;
use crate::{Client, Selection};

/// Returns the messages as they were published, unfinished tombstones included, and how many cannot be had.
pub async fn export(client: &Client, selection: &Selection) -> anyhow::Result<(Vec<Value>, usize)> {
    let fleet = client.list([selection.filter()]).await?;
    fleet.ensure_has(selection)?;
    let (mut resources, mut missing) = (Vec::new(), 0);
    for (key, stored) in fleet.in_order() {
        // An owner publishes its parts again by itself. From a file, one could come back with no owner to end it.
        if stored.is_gone() || owner_of(stored).is_some() || !selection.labels.matches(&stored.labels()) {
            continue;
        }
        let why = match (&stored.message, stored.desired()) {
            _ if stored.is_rewound() => "it is Rewound: NATS has lost its newest message".into(),
            (_, Some(Err(invalid))) => format!("its last message is invalid: {invalid}"),
            _ if stored.is_in(State::Rejected) => {
                "its last message was rejected, and the spec in force is not in NATS".into()
            }
            (Some(message), _) => {
                let mut resource = decode::tree(&message.body)?;
                resource["kind"] = key.kind.as_str().into();
                resource["scope"] = key.scope.as_str().into();
                resource["name"] = key.name.as_str().into();
                resources.push(resource);
                continue;
            }
            _ if stored.is_spec_lost() => "NATS has lost its spec".into(),
            // This is a node that was never sent a spec.
            _ => continue,
        };
        client.note(format_args!("{}: left out, since {why}; apply it again", words(&key)));
        missing += 1;
    }
    // An emptied NATS must not pass for a backup.
    anyhow::ensure!(resources.len() + missing > 0, "there is nothing to export");
    Ok((resources, missing))
}
