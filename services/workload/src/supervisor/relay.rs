//! A relay is a unix socket in the group's directory that leads to Consul, or to the bootstrap runner's relay. It only copies bytes.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use pillion_consul::Endpoint;
use pillion_schemas::kinds::proxy::XdsAddress;
use pillion_schemas::{Fault, Reason};
use pillion_sys::sockets;
use tokio::io::copy_bidirectional;
use tokio::net::{TcpStream, UnixListener, UnixStream};
use tokio::task::JoinSet;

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

/// Any user may connect, since only the tasks that the socket is for can see its directory.
pub(super) fn listen(socket: &Path) -> Result<UnixListener, Fault> {
    sockets::listen(socket, 0o666, None, None)
        .map_err(|error| Fault::stalled(Reason::FileError, format!("cannot listen on {}: {error}", socket.display())))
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
        Target::Unix(path) => copy_bidirectional(&mut client, &mut sockets::connect(&path).await?).await,
        Target::Tcp(address) => {
            let mut server = tokio::time::timeout(Duration::from_secs(5), TcpStream::connect(address)).await??;
            server.set_nodelay(true)?;
            copy_bidirectional(&mut client, &mut server).await
        }
    }
}
