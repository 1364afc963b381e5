//! `pillion-csi-dir`: a CSI plugin whose volumes are directories, for trying pillion and testing it.
//!
//! One process is controller and node, and several that share `--data-dir` act as several nodes. `grpc` takes the
//! calls, `volumes` does the controller's work, and `mounting` the node's.
#![doc(hidden)]

mod grpc;
mod mounting;
mod volumes;

use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, ensure};
use pillion_csi_spec::controller_server::ControllerServer;
use pillion_csi_spec::identity_server::IdentityServer;
use pillion_csi_spec::node_server::NodeServer;
use pillion_sys::LogArgs;
use tokio::net::{UnixListener, UnixStream};
use tokio_stream::wrappers::UnixListenerStream;

#[derive(clap::Args)]
#[command(after_help = "Example:
  pillion-csi-dir --endpoint unix:///run/csi.sock --data-dir /srv/volumes")]
pub struct Args {
    /// The socket to listen on
    #[arg(long, env = "CSI_ENDPOINT", value_name = "unix:///PATH", value_parser = pillion_csi_spec::socket_path)]
    endpoint: PathBuf,
    /// Volumes are the directories in DIR/volumes. One that is missing is made at its first use, unless --strict is given
    #[arg(long, env = "PILLION_DATA_DIR", value_name = "DIR")]
    data_dir: PathBuf,
    /// Answer NOT_FOUND for a volume that nobody has made, and for a node that has never used DIR, as CSI demands
    #[arg(long, env = "PILLION_STRICT", value_parser = clap::builder::BoolishValueParser::new())]
    strict: bool,
    /// This node's id
    #[arg(long, env = "PILLION_NODE_ID", value_name = "ID", default_value = "local")]
    node_id: String,
    /// Use symbolic links even where bind mounts are allowed. A link cannot be made read-only
    #[arg(long, env = "PILLION_LINKS", value_parser = clap::builder::BoolishValueParser::new())]
    links: bool,
    /// On SIGTERM, detach every mount under this directory
    #[arg(long, env = "PILLION_UNMOUNT_ON_EXIT", value_name = "DIR")]
    unmount_on_exit: Option<PathBuf>,
    #[command(flatten)]
    log: LogArgs,
}

pub fn run(args: Args) -> ExitCode {
    pillion_sys::run_until_signal(&args.log, async |stop| {
        let volumes = volumes::Volumes::open(&args.data_dir, args.links, args.strict)
            .and_then(|volumes| volumes.register(&args.node_id));
        let volumes = volumes.with_context(|| format!("cannot use {} (--data-dir)", args.data_dir.display()))?;
        tracing::info!("publishing volumes as {}", if volumes.mounts { "bind mounts" } else { "links" });
        let plugin = grpc::Plugin { volumes: Arc::new(volumes), node_id: args.node_id };
        let server = tonic::transport::Server::builder()
            .add_service(IdentityServer::new(plugin.clone()))
            .add_service(ControllerServer::new(plugin.clone()))
            .add_service(NodeServer::new(plugin.clone()))
            .serve_with_incoming(UnixListenerStream::new(listen(&args.endpoint).await?));
        tokio::select! {
            ended = server => ended?,
            () = stop => {}
        }
        let _ = std::fs::remove_file(&args.endpoint);
        if let Some(directory) = &args.unmount_on_exit {
            let _no_call_is_running = plugin.volumes.lock()?;
            pillion_sys::mounts::detach_all(directory)?;
        }
        Ok(())
    })
}

async fn listen(path: &Path) -> anyhow::Result<UnixListener> {
    ensure!(UnixStream::connect(path).await.is_err(), "another plugin listens on {}", path.display());
    if std::fs::metadata(path).is_ok_and(|found| found.file_type().is_socket()) {
        std::fs::remove_file(path)?;
    }
    let listener = UnixListener::bind(path).with_context(|| format!("cannot listen on {}", path.display()))?;
    // With this mode a controller need not be root, only in the plugin's group.
    std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o660))?;
    Ok(listener)
}
