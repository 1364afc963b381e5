//! The `image` resources that stand for one cluster's nodes, published like any other client's.

use pillion_bus::{Bus, Consumer, Error, Grants, Stream};
use pillion_client::{Client, Fleet};
use pillion_nomad_api::Node;
use pillion_schemas::kinds::image::{Image, ImageSpec, Role};
use pillion_schemas::text::one_line;
use pillion_schemas::{Change, Desired, Kind, Labels, Segment, Status};

use crate::{NAME, ROLES};

pub(crate) struct Images {
    client: Client,
    cluster: Segment,
}

fn filter(cluster: &Segment) -> String {
    format!("{}.*.{NAME}.{cluster}.>", Image::NAME)
}

fn consumer(cluster: &Segment) -> String {
    format!("{NAME}_{cluster}_{}", Image::NAME)
}

pub(crate) fn permissions(grants: &mut Grants, cluster: &Segment) {
    for stream in [Stream::Desired, Stream::Status] {
        grants.watch(stream, &filter(cluster), Consumer::Named(&consumer(cluster)));
    }
    grants.write(Stream::Desired, &filter(cluster));
    grants.hear_statuses(&filter(cluster));
}

pub(crate) fn role_name(role: Role) -> &'static str {
    match role {
        Role::Sidecar => "sidecar",
        Role::Gateway => "gateway",
    }
}

impl Images {
    pub(crate) fn new(bus: Bus, cluster: Segment) -> Self {
        Self { client: Client::with_consumer(bus, consumer(&cluster)), cluster }
    }

    /// The scope is what `pillion-node` would call the machine. Nomad's names need not be unique, so the id is in the name.
    pub(crate) fn key(&self, node: &Node, role: Role) -> String {
        let label = node.name.split('.').next().unwrap_or_default().to_lowercase();
        let scope = if label.parse::<Segment>().is_ok() { &label } else { &node.id };
        format!("{}.{scope}.{NAME}.{}.{}.{}", Image::NAME, self.cluster, node.id, role_name(role))
    }

    pub(crate) async fn status_changes(&self) -> Result<impl futures::Stream<Item = Status> + use<>, Error> {
        self.client.status_changes(&[filter(&self.cluster)]).await
    }

    pub(crate) async fn list(&self) -> Result<Fleet, Error> {
        self.client.bus.ensure(Stream::Status).await?;
        self.client.bus.ensure(Stream::Desired).await?;
        self.client.list([filter(&self.cluster)]).await
    }

    pub(crate) async fn publish(&self, node: &Node, spec: &ImageSpec, expected: u64) -> Result<u64, Error> {
        let labels =
            [("nomad-cluster".into(), self.cluster.to_string()), ("nomad-node".into(), one_line(&node.name, 256))];
        let desired = Desired { change: Change::Apply(serde_json::json!(spec)), labels: labels.into() };
        self.client.publish(&self.key(node, spec.role), &desired, expected).await
    }

    /// Deletes the images of nodes that Nomad has forgotten, and those under a node's former name. `node_with` returns
    /// `None` for an id that Nomad does not list, and `Some(None)` for a node that could not be read.
    pub(crate) async fn delete_stale<'a>(
        &self,
        images: &Fleet,
        node_with: impl Fn(&str) -> Option<Option<&'a Node>>,
    ) -> Result<(), Error> {
        for image in images.resources() {
            let is_in_use = match image.key.rsplit('.').nth(1).and_then(&node_with) {
                Some(Some(node)) => ROLES.iter().any(|role| self.key(node, *role) == image.key),
                Some(None) => true,
                None => false,
            };
            if !is_in_use && (image.spec::<Image>().is_some() || image.current_status().is_some_and(Status::is_rewound))
            {
                let tombstone = Desired { change: Change::Delete, labels: Labels::new() };
                self.client.publish(&image.key, &tombstone, image.generation()).await?;
            }
        }
        Ok(())
    }
}
