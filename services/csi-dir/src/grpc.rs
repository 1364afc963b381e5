//! Implements the three CSI services on top of [`Volumes`].

use std::path::PathBuf;
use std::sync::Arc;

use pillion_csi_spec::controller_server::Controller;
use pillion_csi_spec::identity_server::Identity;
use pillion_csi_spec::node_server::Node;
use pillion_csi_spec::volume_capability::AccessType;
use pillion_csi_spec::{
    Attach, Attached, CONTROLLER_SERVICE, Capabilities, Detach, Mode, NodeInfo, Nothing, PUBLISH_UNPUBLISH_VOLUME,
    PluginInfo, Publish, Readiness, STAGE_UNSTAGE_VOLUME, Stage, Undo, VolumeCapability,
};
use tonic::{Request, Response, Status};

use crate::volumes::{Changed, Volumes};

type Reply<T> = Result<Response<T>, Status>;

#[derive(Clone)]
pub(crate) struct Plugin {
    pub(crate) volumes: Arc<Volumes>,
    pub(crate) node_id: String,
}

impl Plugin {
    /// Runs one call and logs it under the lock, so that the log gives the true order of effects.
    async fn call<T: Default>(
        &self,
        call: &'static str,
        volume: String,
        work: impl FnOnce(&Volumes, &str) -> Changed + Send + 'static,
    ) -> Reply<T> {
        let volumes = self.volumes.clone();
        let done = pillion_sys::files::blocking(move || {
            let _lock = volumes.lock()?;
            let done = work(&volumes, &volume);
            match &done {
                Ok(changed) => tracing::info!(call, volume, changed),
                Err(status) => tracing::warn!(call, volume, error = status.message()),
            }
            Ok(done)
        });
        done.await?.map(|_| Response::new(T::default()))
    }
}

fn mode_of(capability: Option<&VolumeCapability>) -> Result<Mode, Status> {
    let Some(VolumeCapability { access_type: Some(AccessType::Mount(_)), access_mode: Some(access) }) = capability
    else {
        return Err(Status::invalid_argument("a directory can only be used as a file system"));
    };
    Ok(access.mode())
}

#[tonic::async_trait]
impl Identity for Plugin {
    async fn get_plugin_info(&self, _: Request<Nothing>) -> Reply<PluginInfo> {
        Ok(PluginInfo { name: "dir.pillion".into(), vendor_version: env!("CARGO_PKG_VERSION").into() }.into())
    }

    async fn get_plugin_capabilities(&self, _: Request<Nothing>) -> Reply<Capabilities> {
        Ok(Capabilities::of(&[CONTROLLER_SERVICE]).into())
    }

    async fn probe(&self, _: Request<Nothing>) -> Reply<Readiness> {
        Ok(Readiness { ready: Some(true) }.into())
    }
}

#[tonic::async_trait]
impl Controller for Plugin {
    async fn controller_get_capabilities(&self, _: Request<Nothing>) -> Reply<Capabilities> {
        Ok(Capabilities::of(&[PUBLISH_UNPUBLISH_VOLUME]).into())
    }

    async fn controller_publish_volume(&self, request: Request<Attach>) -> Reply<Attached> {
        let Attach { volume_id, node_id, volume_capability, .. } = request.into_inner();
        let mode = mode_of(volume_capability.as_ref());
        self.call("attach", volume_id, move |volumes, id| volumes.attach(id, &node_id, mode?)).await
    }

    async fn controller_unpublish_volume(&self, request: Request<Detach>) -> Reply<Nothing> {
        let Detach { volume_id, node_id, .. } = request.into_inner();
        self.call("detach", volume_id, move |volumes, id| volumes.detach(id, &node_id)).await
    }
}

#[tonic::async_trait]
impl Node for Plugin {
    async fn node_get_info(&self, _: Request<Nothing>) -> Reply<NodeInfo> {
        Ok(NodeInfo { node_id: self.node_id.clone() }.into())
    }

    async fn node_get_capabilities(&self, _: Request<Nothing>) -> Reply<Capabilities> {
        Ok(Capabilities::of(&[STAGE_UNSTAGE_VOLUME]).into())
    }

    async fn node_stage_volume(&self, request: Request<Stage>) -> Reply<Nothing> {
        let (Stage { volume_id, staging_target_path, .. }, node) = (request.into_inner(), self.node_id.clone());
        self.call("stage", volume_id, move |volumes, id| volumes.stage(id, &node, staging_target_path.as_ref())).await
    }

    async fn node_unstage_volume(&self, request: Request<Undo>) -> Reply<Nothing> {
        let Undo { volume_id, path } = request.into_inner();
        self.call("unstage", volume_id, move |volumes, _| volumes.unstage(path.as_ref())).await
    }

    async fn node_publish_volume(&self, request: Request<Publish>) -> Reply<Nothing> {
        let Publish { volume_id, staging_target_path, target_path, readonly, .. } = request.into_inner();
        let (staging, target) = (PathBuf::from(staging_target_path), PathBuf::from(target_path));
        self.call("publish", volume_id, move |volumes, _| volumes.publish(&staging, &target, readonly)).await
    }

    async fn node_unpublish_volume(&self, request: Request<Undo>) -> Reply<Nothing> {
        let Undo { volume_id, path } = request.into_inner();
        self.call("unpublish", volume_id, move |volumes, _| volumes.unpublish(path.as_ref())).await
    }
}
