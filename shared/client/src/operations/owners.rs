//! Resources that another resource has made, and that come and go with it.

use pillion_bus::Error;
use pillion_schemas::kinds::rollout;
use pillion_schemas::kinds::workload::{PART_OF, Workload};
use pillion_schemas::{Key, Kind};

use crate::fleet::filters;
use crate::text::words;
use crate::{Client, StoredResource};

/// Names the workload or the rollout that has made the resource.
pub(super) fn owner_of(stored: &StoredResource) -> Option<Key> {
    let (labels, (_, scope, _)) = (stored.labels(), Key::split(&stored.key)?);
    let workload = labels.get(PART_OF).and_then(|name| Key::new(Workload::NAME, scope, name).ok());
    workload.or_else(|| rollout::owner_in(&labels))
}

/// Returns those of `resources` whose owner still exists, each with a sentence that says so.
pub(super) async fn owned<'a>(
    client: &Client,
    resources: impl Iterator<Item = &'a StoredResource>,
) -> Result<Vec<(&'a StoredResource, String)>, Error> {
    let children = Vec::from_iter(resources.filter_map(|stored| Some((stored, owner_of(stored)?))));
    let owners = client.list_statuses(filters(children.iter().map(|(_, owner)| owner))).await?;
    let explained = |(stored, owner): (&'a StoredResource, Key)| {
        owners.get(&owner).filter(|owner| !owner.is_gone())?;
        let fix = match owner.kind.as_str() {
            Workload::NAME => "delete the workload, or drain its node",
            _ => "change or delete the rollout, or change the node's meta",
        };
        Some((stored, format!("{} is a part of {}, and goes with that; {fix}", words(&stored.key), words(&owner))))
    };
    Ok(children.into_iter().filter_map(explained).collect())
}

pub(super) async fn refuse_owned(client: &Client, stored: &StoredResource) -> anyhow::Result<()> {
    match owned(client, [stored].into_iter()).await?.pop() {
        Some((_, problem)) => anyhow::bail!(problem),
        None => Ok(()),
    }
}
