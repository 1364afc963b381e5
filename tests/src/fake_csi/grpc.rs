//! The fake plugin's sockets.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use pillion_csi_spec::controller_server::{Controller, ControllerServer};
use pillion_csi_spec::identity_server::{Identity, IdentityServer};
use pillion_csi_spec::node_server::{Node, NodeServer};
use pillion_csi_spec::{
    Attach, Attached, CONTROLLER_SERVICE, Capabilities, Detach, Entry, LIST_VOLUMES_PUBLISHED_NODES, Listing, NodeInfo,
    Nothing, PUBLISH_READONLY, PUBLISH_UNPUBLISH_VOLUME, Page, PluginInfo, Publish, Readiness, STAGE_UNSTAGE_VOLUME,
    Stage, Undo, VolumeInfo, VolumeStatus,
};
use tokio_stream::wrappers::UnixListenerStream;
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::{Request, Response, Status};

use super::{Call, FakeCsi};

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
        let (endpoint, stop) = (Endpoint { plugin: self.clone(), node: node.into() }, CancellationToken::new());
        let incoming = UnixListenerStream::new(tokio::net::UnixListener::bind(path).unwrap());
        let server = tonic::transport::Server::builder()
            .add_service(IdentityServer::new(endpoint.clone()))
            .add_optional_service(self.0.abilities.has_controller.then(|| ControllerServer::new(endpoint.clone())))
            .add_service(NodeServer::new(endpoint));
        tokio::spawn(server.serve_with_incoming_shutdown(incoming, stop.clone().cancelled_owned()));
        Socket { path: path.into(), _stop: stop.drop_guard() }
    }
}

impl Endpoint {
    async fn on_node(&self, call: Call) -> Reply<Nothing> {
        self.plugin.handle(Call { node: self.node.clone(), ..call }).await.map(|()| Nothing {}.into())
    }
}

fn listed_if(able: bool, numbers: &[i32]) -> Reply<Capabilities> {
    Ok(Capabilities::of(if able { numbers } else { &[] }).into())
}

#[tonic::async_trait]
impl Identity for Endpoint {
    async fn get_plugin_info(&self, _: Request<Nothing>) -> Reply<PluginInfo> {
        Ok(PluginInfo { name: "fake.pillion".into(), vendor_version: "0".into() }.into())
    }

    async fn get_plugin_capabilities(&self, _: Request<Nothing>) -> Reply<Capabilities> {
        listed_if(self.plugin.0.abilities.has_controller, &[CONTROLLER_SERVICE])
    }

    async fn probe(&self, _: Request<Nothing>) -> Reply<Readiness> {
        Ok(Readiness { ready: None }.into())
    }
}

#[tonic::async_trait]
impl Controller for Endpoint {
    async fn controller_get_capabilities(&self, _: Request<Nothing>) -> Reply<Capabilities> {
        listed_if(
            self.plugin.0.abilities.attaches,
            &[PUBLISH_UNPUBLISH_VOLUME, PUBLISH_READONLY, LIST_VOLUMES_PUBLISHED_NODES],
        )
    }

    async fn controller_publish_volume(&self, request: Request<Attach>) -> Reply<Attached> {
        let Attach { volume_id: volume, node_id: node, volume_capability: capability, readonly: read_only, .. } =
            request.into_inner();
        let publish_context = [("device".into(), format!("/dev/{volume}"))].into();
        self.plugin.handle(Call { name: "attach", node, volume, capability, read_only, ..Call::default() }).await?;
        Ok(Attached { publish_context }.into())
    }

    async fn controller_unpublish_volume(&self, request: Request<Detach>) -> Reply<Nothing> {
        let Detach { volume_id: volume, node_id: node, .. } = request.into_inner();
        self.plugin.handle(Call { name: "detach", node, volume, ..Call::default() }).await.map(|()| Nothing {}.into())
    }

    async fn list_volumes(&self, request: Request<Page>) -> Reply<Listing> {
        let (Page { max_entries, starting_token }, mut all) = (request.into_inner(), BTreeMap::<_, Vec<_>>::new());
        for (volume, node) in self.plugin.state().attached.iter().filter(|(volume, _)| *volume >= starting_token) {
            all.entry(volume.clone()).or_default().push(node.clone());
        }
        let next_token = all.keys().nth(max_entries as usize).cloned().unwrap_or_default();
        let entries = all.into_iter().take(max_entries as usize).map(|(volume_id, published_node_ids)| Entry {
            volume: Some(VolumeInfo { volume_id, ..VolumeInfo::default() }),
            status: Some(VolumeStatus { published_node_ids }),
        });
        Ok(Listing { entries: entries.collect(), next_token }.into())
    }
}

#[tonic::async_trait]
impl Node for Endpoint {
    async fn node_get_info(&self, _: Request<Nothing>) -> Reply<NodeInfo> {
        match self.plugin.0.abilities.attaches {
            true => Ok(NodeInfo { node_id: self.node.clone() }.into()),
            false => Err(Status::unimplemented("it attaches nothing")),
        }
    }

    async fn node_get_capabilities(&self, _: Request<Nothing>) -> Reply<Capabilities> {
        listed_if(self.plugin.0.abilities.stages, &[STAGE_UNSTAGE_VOLUME])
    }

    async fn node_stage_volume(&self, request: Request<Stage>) -> Reply<Nothing> {
        let Stage {
            volume_id: volume, staging_target_path: path, volume_capability: capability, publish_context, ..
        } = request.into_inner();
        self.on_node(Call { name: "stage", volume, path, capability, publish_context, ..Call::default() }).await
    }

    async fn node_publish_volume(&self, request: Request<Publish>) -> Reply<Nothing> {
        let Publish {
            volume_id: volume,
            target_path: path,
            volume_capability: capability,
            publish_context,
            readonly: read_only,
            ..
        } = request.into_inner();
        self.on_node(Call { name: "publish", volume, path, capability, publish_context, read_only, ..Call::default() })
            .await
    }

    async fn node_unstage_volume(&self, request: Request<Undo>) -> Reply<Nothing> {
        let Undo { volume_id: volume, path } = request.into_inner();
        self.on_node(Call { name: "unstage", volume, path, ..Call::default() }).await
    }

    async fn node_unpublish_volume(&self, request: Request<Undo>) -> Reply<Nothing> {
        let Undo { volume_id: volume, path } = request.into_inner();
        self.on_node(Call { name: "unpublish", volume, path, ..Call::default() }).await
    }
}
