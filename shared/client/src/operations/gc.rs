//! Removing finished tombstones and their statuses from NATS.

use std::time::{Duration, SystemTime};

use anyhow::Context;
use futures::{StreamExt, TryStreamExt};
use pillion_bus::Stream;
use pillion_schemas::{State, Status, Timestamp};

use crate::liveness::{Dependent, PINGS};
use crate::text::words;
use crate::{Client, StoredResource};

/// Removes the deletions that finished at least `older_than` ago, and returns their statuses.
pub async fn collect(client: &Client, older_than: Duration, is_dry_run: bool) -> anyhow::Result<Vec<Status>> {
    let fleet = client.list([">"]).await?;
    let now = SystemTime::now().into();
    let mut garbage = Vec::from_iter(fleet.resources().filter(|stored| is_garbage(stored, older_than, now)));
    // If NATS has lost a tombstone, its status may be all that tells a service so. A running service has seen it.
    let needing_service = |stored: &StoredResource| Dependent::of(stored).filter(|_| stored.message.is_none());
    let liveness = client.ping(PINGS, garbage.iter().copied().filter_map(needing_service)).await?;
    garbage.retain(|stored| needing_service(stored).is_none_or(|dependent| liveness.missing_for(&dependent).is_none()));
    let remove_one = async |stored: &StoredResource| {
        let is_removed = is_dry_run || remove(client, stored).await?;
        anyhow::Ok(if is_removed { stored.status().cloned() } else { None })
    };
    let removed: Vec<_> = futures::stream::iter(garbage).map(remove_one).buffered(16).try_collect().await?;
    Ok(removed.into_iter().flatten().collect())
}

/// A `deleted` with no message beside it is what a run that was cut short leaves, or a loss of NATS's data.
fn is_garbage(stored: &StoredResource, older_than: Duration, now: Timestamp) -> bool {
    stored.is_in(State::Deleted)
        && (stored.message.is_none() || stored.is_tombstone())
        && stored.current().is_some_and(|status| now.after(status.at.into()) >= older_than)
}

/// Removes the very message and status that were read, and returns false if the message has been replaced. The message
/// goes first, because without its status it would be acted on again.
pub(super) async fn remove(client: &Client, stored: &StoredResource) -> anyhow::Result<bool> {
    let failure = || format!("cannot remove {} (it is safe to run this again)", words(&stored.key));
    if let Some(message) = &stored.message
        && !client.bus.remove(Stream::Desired, message.generation).await.with_context(failure)?
    {
        return Ok(false);
    }
    if let Some(status) = &stored.stored_status {
        client.bus.remove(Stream::Status, status.revision).await.with_context(failure)?;
    }
    Ok(true)
}
