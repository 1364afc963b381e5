//! Implements the three CSI services on top of [`Volumes`].

use std::path::PathBuf;
use std::sync::Arc;

use pillion_csi_spec::controller_server::Controller;
use pillion_csi_spec::identity_server::Identity;
use pillion_csi_spec::node_server::Node;
use pillion_csi_spec::volume_capability::AccessType;
use pillion_csi_spec::{
    Attach, Attached, Capabilities, Confirmed, Destroy, Detach, Entry, Expand, Expanded, Mode, NewVolume, NodeInfo,
    Nothing, PluginInfo, Publish, Readiness, Stage, Undo, Validate, Validation, VolumeCapability, VolumeInfo,
    controller_can, expands, node_can, plugin_can,
};
use tonic::{Request, Response, Status};

use crate::volumes::{Changed, Volumes, check_id, id_for};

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
            let done = check_id(&volume).and_then(|id| work(&volumes, id));
            match &done {
                Ok(changed) => tracing::info!(call, volume, changed),
                Err(status) => tracing::warn!(call, volume, error = status.message()),
            }
            Ok(done)
        });
        done.await?.map(|_| Response::new(T::default()))
    }
}

fn no_capability() -> Status {
    Status::invalid_argument("no volume capability is given")
}

fn check_all(capabilities: &[VolumeCapability]) -> Result<(), Status> {
    capabilities.first().ok_or_else(no_capability)?;
    capabilities.iter().try_for_each(|capability| mode_of(Some(capability)).map(drop))
}

fn mode_of(capability: Option<&VolumeCapability>) -> Result<Mode, Status> {
    let VolumeCapability { access_type: Some(AccessType::Mount(_)), access_mode: Some(access) } =
        capability.ok_or_else(no_capability)?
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
        Ok(Capabilities::of(&[plugin_can::CONTROLLER_SERVICE]).and_expansion(expands::ONLINE).into())
    }

    async fn probe(&self, _: Request<Nothing>) -> Reply<Readiness> {
        Ok(Readiness { ready: Some(true) }.into())
    }
}

#[tonic::async_trait]
impl Controller for Plugin {
    async fn controller_get_capabilities(&self, _: Request<Nothing>) -> Reply<Capabilities> {
        use controller_can::{CREATE_DELETE_VOLUME, EXPAND_VOLUME, PUBLISH_UNPUBLISH_VOLUME, SINGLE_NODE_MULTI_WRITER};
        Ok(Capabilities::of(&[CREATE_DELETE_VOLUME, PUBLISH_UNPUBLISH_VOLUME, EXPAND_VOLUME, SINGLE_NODE_MULTI_WRITER])
            .into())
    }

    async fn create_volume(&self, request: Request<NewVolume>) -> Reply<Entry> {
        let NewVolume { name, capacity_range, volume_capabilities, parameters, .. } = request.into_inner();
        check_all(&volume_capabilities)?;
        if let Some(key) = parameters.keys().next() {
            return Err(Status::invalid_argument(format!("a directory has no parameters, such as `{key}`")));
        }
        let (volume_id, capacity) = (id_for(&name), capacity_range.unwrap_or_default());
        self.call::<Nothing>("create", volume_id.clone(), move |volumes, id| volumes.create(id, capacity)).await?;
        let volume = VolumeInfo { capacity_bytes: self.volumes.size(&volume_id)?, volume_id, ..VolumeInfo::default() };
        Ok(Entry { volume: Some(volume), status: None }.into())
    }

    async fn controller_expand_volume(&self, request: Request<Expand>) -> Reply<Expanded> {
        let Expand { volume_id, capacity_range, .. } = request.into_inner();
        let size = capacity_range.ok_or_else(|| Status::invalid_argument("no capacity is given"))?.required_bytes;
        self.call::<Nothing>("expand", volume_id.clone(), move |volumes, id| volumes.expand(id, size)).await?;
        Ok(Expanded { capacity_bytes: self.volumes.size(&volume_id)?, node_expansion_required: false }.into())
    }

    async fn delete_volume(&self, request: Request<Destroy>) -> Reply<Nothing> {
        self.call("delete", request.into_inner().volume_id, Volumes::delete).await
    }

    async fn validate_volume_capabilities(&self, request: Request<Validate>) -> Reply<Validation> {
        let Validate { volume_id, volume_capabilities, .. } = request.into_inner();
        if volume_capabilities.is_empty() {
            return Err(no_capability());
        }
        self.volumes.existing(&volume_id)?;
        Ok(Response::new(match check_all(&volume_capabilities) {
            Ok(()) => Validation { confirmed: Some(Confirmed { volume_capabilities }), message: String::new() },
            Err(status) => Validation { confirmed: None, message: status.message().into() },
        }))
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
        Ok(NodeInfo { node_id: self.node_id.clone(), ..NodeInfo::default() }.into())
    }

    async fn node_get_capabilities(&self, _: Request<Nothing>) -> Reply<Capabilities> {
        Ok(Capabilities::of(&[node_can::STAGE_UNSTAGE_VOLUME, node_can::SINGLE_NODE_MULTI_WRITER]).into())
    }

    async fn node_stage_volume(&self, request: Request<Stage>) -> Reply<Nothing> {
        let Stage { volume_id, staging_target_path, volume_capability, .. } = request.into_inner();
        let node = mode_of(volume_capability.as_ref()).map(|_| self.node_id.clone())?;
        self.call("stage", volume_id, move |volumes, id| volumes.stage(id, &node, staging_target_path.as_ref())).await
    }

    async fn node_unstage_volume(&self, request: Request<Undo>) -> Reply<Nothing> {
        let Undo { volume_id, path } = request.into_inner();
        self.call("unstage", volume_id, move |volumes, _| volumes.unstage(path.as_ref())).await
    }

    async fn node_publish_volume(&self, request: Request<Publish>) -> Reply<Nothing> {
        let Publish { volume_id, staging_target_path, target_path, volume_capability, readonly, .. } =
            request.into_inner();
        let mode = mode_of(volume_capability.as_ref())?;
        let (staging, target) = (PathBuf::from(staging_target_path), PathBuf::from(target_path));
        self.call("publish", volume_id, move |volumes, id| volumes.publish(id, mode, [&staging, &target], readonly))
            .await
    }

    async fn node_unpublish_volume(&self, request: Request<Undo>) -> Reply<Nothing> {
        let Undo { volume_id, path } = request.into_inner();
        self.call("unpublish", volume_id, move |volumes, _| volumes.unpublish(path.as_ref())).await
    }
}
