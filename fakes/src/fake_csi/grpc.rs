//! The fake plugin's sockets.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use pillion_csi_spec::controller_server::{Controller, ControllerServer};
use pillion_csi_spec::identity_server::{Identity, IdentityServer};
use pillion_csi_spec::node_server::{Node, NodeServer};
use pillion_csi_spec::{
    Attach, Attached, Capabilities, Condition, Confirmed, Destroy, Detach, Entry, Expand, Expanded, Inspect, Listing,
    NewVolume, NodeExpand, NodeExpanded, NodeInfo, Nothing, Page, PluginInfo, Publish, Readiness, Stage, Stats,
    Topology, Undo, Validate, Validation, VolumeInfo, VolumeStatus, controller_can, expands, node_can, plugin_can,
};
use tokio_stream::wrappers::UnixListenerStream;
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::transport::server::Router;
use tonic::{Request, Response, Status};

use super::{Abilities, Call, FakeCsi, Growth};

type Reply<T> = Result<Response<T>, Status>;

/// Dropping it stops the plugin on that socket.
pub struct Socket {
    path: PathBuf,
    _stop: DropGuard,
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}

#[derive(Clone)]
struct Endpoint {
    plugin: FakeCsi,
    node: String,
}

impl FakeCsi {
    /// Serves as the controller, and as the node with this id.
    pub fn serve(&self, path: &Path, node: &str) -> Socket {
        let incoming = UnixListenerStream::new(tokio::net::UnixListener::bind(path).unwrap());
        let stop = CancellationToken::new();
        tokio::spawn(self.router(node).serve_with_incoming_shutdown(incoming, stop.clone().cancelled_owned()));
        Socket { path: path.into(), _stop: stop.drop_guard() }
    }

    /// Gives what [`Self::serve`] serves, for connections of any kind.
    pub fn router(&self, node: &str) -> Router {
        let endpoint = Endpoint { plugin: self.clone(), node: node.into() };
        tonic::transport::Server::builder()
            .add_service(IdentityServer::new(endpoint.clone()))
            .add_optional_service(self.0.abilities.has_controller.then(|| ControllerServer::new(endpoint.clone())))
            .add_service(NodeServer::new(endpoint))
    }
}

impl Endpoint {
    async fn on_node(&self, call: Call) -> Reply<Nothing> {
        let path = self.plugin.state().resolve(call.path);
        self.plugin.handle(Call { node: self.node.clone(), path, ..call }).await.map(|()| Nothing {}.into())
    }

    /// Begins a call that changes nothing.
    async fn query(&self) -> Abilities {
        let abilities = self.plugin.0.abilities;
        if !abilities.query_delay.is_zero() {
            tokio::time::sleep(abilities.query_delay).await;
        }
        let is_announcing = self.plugin.state().is_announcing;
        Abilities {
            attaches: abilities.attaches && is_announcing,
            stages: abilities.stages && is_announcing,
            ..abilities
        }
    }

    fn condition(&self, volume: &str) -> Option<Condition> {
        let words = self.plugin.state().abnormal.get(volume).cloned();
        Some(Condition { abnormal: words.is_some(), message: words.unwrap_or_default() })
    }
}

fn listed(groups: &[(bool, &[i32])]) -> Capabilities {
    Capabilities::of(&Vec::from_iter(groups.iter().filter(|(able, _)| *able).flat_map(|(_, all)| all.iter().copied())))
}

fn zone(name: String) -> Topology {
    Topology { segments: [("zone".into(), name)].into() }
}

#[tonic::async_trait]
impl Identity for Endpoint {
    async fn get_plugin_info(&self, _: Request<Nothing>) -> Reply<PluginInfo> {
        Ok(PluginInfo { name: "fake.pillion".into(), vendor_version: "0".into() }.into())
    }

    async fn get_plugin_capabilities(&self, _: Request<Nothing>) -> Reply<Capabilities> {
        use plugin_can::{CONTROLLER_SERVICE, VOLUME_ACCESSIBILITY_CONSTRAINTS};
        let can = self.plugin.0.abilities;
        let services = listed(&[
            (can.has_controller, &[CONTROLLER_SERVICE]),
            (can.has_zones, &[VOLUME_ACCESSIBILITY_CONSTRAINTS]),
        ]);
        Ok(Response::new(match can.growth {
            Growth::Never => services,
            Growth::Offline => services.and_expansion(expands::OFFLINE),
            Growth::Online | Growth::OnNodes => services.and_expansion(expands::ONLINE),
        }))
    }

    async fn probe(&self, _: Request<Nothing>) -> Reply<Readiness> {
        self.query().await;
        Ok(Readiness { ready: None }.into())
    }
}

#[tonic::async_trait]
impl Controller for Endpoint {
    async fn controller_get_capabilities(&self, _: Request<Nothing>) -> Reply<Capabilities> {
        use controller_can::*;
        let can = self.plugin.0.abilities;
        let attaches = can.attaches && self.plugin.state().is_announcing;
        Ok(Response::new(listed(&[
            (true, &[CREATE_DELETE_VOLUME, LIST_VOLUMES, VOLUME_CONDITION]),
            (attaches, &[PUBLISH_UNPUBLISH_VOLUME, LIST_VOLUMES_PUBLISHED_NODES]),
            (can.has_options, &[PUBLISH_READONLY, SINGLE_NODE_MULTI_WRITER]),
            (matches!(can.growth, Growth::Online | Growth::Offline), &[EXPAND_VOLUME]),
        ])))
    }

    async fn controller_publish_volume(&self, request: Request<Attach>) -> Reply<Attached> {
        let Attach {
            volume_id: volume,
            node_id: node,
            volume_capability: capability,
            readonly: read_only,
            secrets,
            ..
        } = request.into_inner();
        let publish_context = [("device".into(), format!("/dev/{volume}"))].into();
        self.plugin
            .handle(Call { name: "attach", node, volume, capability, read_only, secrets, ..Call::default() })
            .await?;
        Ok(Attached { publish_context }.into())
    }

    async fn controller_unpublish_volume(&self, request: Request<Detach>) -> Reply<Nothing> {
        let Detach { volume_id: volume, node_id: node, secrets } = request.into_inner();
        self.plugin
            .handle(Call { name: "detach", node, volume, secrets, ..Call::default() })
            .await
            .map(|()| Nothing {}.into())
    }

    async fn create_volume(&self, request: Request<NewVolume>) -> Reply<Entry> {
        let NewVolume { name: volume_id, capacity_range, secrets, accessibility_requirements, .. } =
            request.into_inner();
        let wanted =
            accessibility_requirements.and_then(|placing| placing.preferred.first()?.segments.get("zone").cloned());
        let (volume, size) = (volume_id.clone(), capacity_range.unwrap().required_bytes);
        self.plugin.handle(Call { name: "create", volume, size, secrets, zone: wanted, ..Call::default() }).await?;
        let made = self.plugin.state().made[&volume_id].clone();
        let (capacity_bytes, accessible_topology) = (made.size, Vec::from_iter(made.zone.map(zone)));
        let volume = VolumeInfo { volume_id, capacity_bytes, accessible_topology, ..VolumeInfo::default() };
        Ok(Entry { volume: Some(volume), status: None }.into())
    }

    async fn controller_expand_volume(&self, request: Request<Expand>) -> Reply<Expanded> {
        let Expand { volume_id, capacity_range, secrets, .. } = request.into_inner();
        let (volume, size) = (volume_id.clone(), capacity_range.unwrap().required_bytes);
        self.plugin.handle(Call { name: "expand", volume, size, secrets, ..Call::default() }).await?;
        Ok(Expanded { capacity_bytes: self.plugin.state().made[&volume_id].size, node_expansion_required: true }.into())
    }

    async fn delete_volume(&self, request: Request<Destroy>) -> Reply<Nothing> {
        let Destroy { volume_id: volume, secrets } = request.into_inner();
        self.plugin
            .handle(Call { name: "delete", volume, secrets, ..Call::default() })
            .await
            .map(|()| Nothing {}.into())
    }

    async fn validate_volume_capabilities(&self, request: Request<Validate>) -> Reply<Validation> {
        let Validate { volume_id, volume_capabilities, .. } = request.into_inner();
        if self.plugin.state().missing.contains(&volume_id) {
            return Err(Status::not_found("no such disk"));
        }
        Ok(Validation { confirmed: Some(Confirmed { volume_capabilities }), message: String::new() }.into())
    }

    async fn list_volumes(&self, request: Request<Page>) -> Reply<Listing> {
        self.query().await;
        let Page { max_entries, starting_token } = request.into_inner();
        let mut all =
            BTreeMap::from_iter(self.plugin.state().abnormal.keys().map(|volume| (volume.clone(), Vec::new())));
        for (volume, node) in &self.plugin.state().attached {
            all.entry(volume.clone()).or_default().push(node.clone());
        }
        let all = all.split_off(&starting_token);
        let next_token = all.keys().nth(max_entries as usize).cloned().unwrap_or_default();
        let entries = all.into_iter().take(max_entries as usize).map(|(volume_id, published_node_ids)| Entry {
            status: Some(VolumeStatus { published_node_ids, volume_condition: self.condition(&volume_id) }),
            volume: Some(VolumeInfo { volume_id, ..VolumeInfo::default() }),
        });
        Ok(Listing { entries: entries.collect(), next_token }.into())
    }
}

#[tonic::async_trait]
impl Node for Endpoint {
    async fn node_get_info(&self, _: Request<Nothing>) -> Reply<NodeInfo> {
        let (node_id, can) = (self.node.clone(), self.query().await);
        let accessible_topology = can.has_zones.then(|| zone(node_id.clone()));
        match can.attaches {
            true => Ok(NodeInfo { node_id, max_volumes_per_node: can.max_volumes, accessible_topology }.into()),
            false => Err(Status::unimplemented("it attaches nothing")),
        }
    }

    async fn node_get_capabilities(&self, _: Request<Nothing>) -> Reply<Capabilities> {
        use node_can::*;
        let can = self.query().await;
        Ok(Response::new(listed(&[
            (true, &[VOLUME_CONDITION]),
            (can.stages, &[STAGE_UNSTAGE_VOLUME]),
            (can.has_options, &[SINGLE_NODE_MULTI_WRITER, VOLUME_MOUNT_GROUP]),
            (can.growth != Growth::Never, &[EXPAND_VOLUME]),
        ])))
    }

    async fn node_stage_volume(&self, request: Request<Stage>) -> Reply<Nothing> {
        let Stage {
            volume_id: volume,
            staging_target_path: path,
            volume_capability: capability,
            publish_context,
            secrets,
            ..
        } = request.into_inner();
        self.on_node(Call { name: "stage", volume, path, capability, publish_context, secrets, ..Call::default() })
            .await
    }

    async fn node_publish_volume(&self, request: Request<Publish>) -> Reply<Nothing> {
        let Publish { volume_id: volume, target_path: path, publish_context, secrets, .. } = request.get_ref().clone();
        let Publish { volume_capability: capability, readonly: read_only, .. } = request.into_inner();
        let call =
            Call { name: "publish", volume, path, capability, publish_context, read_only, secrets, ..Call::default() };
        self.on_node(call).await
    }

    async fn node_unstage_volume(&self, request: Request<Undo>) -> Reply<Nothing> {
        let Undo { volume_id: volume, path } = request.into_inner();
        self.on_node(Call { name: "unstage", volume, path, ..Call::default() }).await
    }

    async fn node_unpublish_volume(&self, request: Request<Undo>) -> Reply<Nothing> {
        let Undo { volume_id: volume, path } = request.into_inner();
        self.on_node(Call { name: "unpublish", volume, path, ..Call::default() }).await
    }

    async fn node_expand_volume(&self, request: Request<NodeExpand>) -> Reply<NodeExpanded> {
        let NodeExpand { volume_id: volume, volume_path: path, capacity_range, secrets, .. } = request.into_inner();
        let size = capacity_range.unwrap().required_bytes;
        self.on_node(Call { name: "node-expand", volume: volume.clone(), path, size, secrets, ..Call::default() })
            .await?;
        Ok(NodeExpanded { capacity_bytes: self.plugin.state().made.get(&volume).map_or(0, |made| made.usable) }.into())
    }

    async fn node_get_volume_stats(&self, request: Request<Inspect>) -> Reply<Stats> {
        Ok(Stats { volume_condition: self.condition(&request.into_inner().volume_id) }.into())
    }
}
