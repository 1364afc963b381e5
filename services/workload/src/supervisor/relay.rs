//! A relay is a unix socket in the group's directory that leads to one of Consul's ports. It only copies bytes.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use pillion_consul::Endpoint;
use pillion_schemas::kinds::proxy::XdsAddress;
use pillion_schemas::{Fault, Reason};
use pillion_sys::files;
use tokio::io::copy_bidirectional;
use tokio::net::{TcpStream, UnixListener, UnixStream};
use tokio::task::JoinSet;

use crate::group::Group;

/// All of a node's groups come from one address, from which Consul takes 200.
const MAX_CONNECTIONS: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Target {
    Tcp(String),
    Unix(PathBuf),
}

impl From<&XdsAddress> for Target {
    fn from(address: &XdsAddress) -> Self {
        match address {
            XdsAddress::Tcp { address, .. } => Self::Tcp(address.to_string()),
            XdsAddress::Unix(path) => Self::Unix(path.into()),
        }
    }
}

impl From<&Endpoint> for Target {
    fn from(endpoint: &Endpoint) -> Self {
        endpoint.socket.clone().map_or_else(|| Self::Tcp(endpoint.authority()), Self::Unix)
    }
}

/// `socket` is the path that tasks see.
pub(super) fn listen(group: &Group, socket: &str) -> Result<UnixListener, Fault> {
    let (directory, name) = (group.sockets(), Path::new(socket).file_name().unwrap_or_default());
    let bind = || {
        // A socket's path may have only 107 bytes, however deep its directory is.
        let opened = File::open(&directory)?;
        let short = PathBuf::from(format!("/proc/self/fd/{}", opened.as_raw_fd())).join(name);
        files::ignore_missing(fs::remove_file(&short))?;
        let listener = UnixListener::bind(&short)?;
        fs::set_permissions(short, Permissions::from_mode(0o666)).map(|()| listener)
    };
    bind().map_err(|error| {
        Fault::stalled(Reason::FileError, format!("cannot listen on {}: {error}", directory.join(name).display()))
    })
}

pub(super) async fn serve(listener: UnixListener, target: Target) {
    let mut connections = JoinSet::new();
    loop {
        while connections.try_join_next().is_some() {}
        if connections.len() >= MAX_CONNECTIONS {
            connections.join_next().await;
        }
        match listener.accept().await {
            Ok((client, _)) => drop(connections.spawn(relay(client, target.clone()))),
            // The process is most likely out of descriptors, and trying again at once would spin.
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

async fn relay(mut client: UnixStream, target: Target) -> io::Result<(u64, u64)> {
    match target {
        Target::Unix(path) => copy_bidirectional(&mut client, &mut UnixStream::connect(path).await?).await,
        Target::Tcp(address) => {
            let mut server = tokio::time::timeout(Duration::from_secs(5), TcpStream::connect(address)).await??;
            server.set_nodelay(true)?;
            copy_bidirectional(&mut client, &mut server).await
        }
    }
}
