//! A fake of an agent's TLS port for gRPC. It stands before the xDS translator, which has no TLS of its own.

use std::net::SocketAddr;
use std::path::Path;

use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use crate::fake_ads::acceptor;

pub struct FakeTlsPort {
    pub address: SocketAddr,
    _server: AbortOnDropHandle<()>,
}

impl FakeTlsPort {
    /// It reads `agent.pem` and `ca.pem` at each handshake, and requires a client certificate.
    pub async fn start(certificates: &Path, behind: SocketAddr) -> Self {
        let (listener, certificates) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), certificates.to_owned());
        let address = listener.local_addr().unwrap();
        let server = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((socket, _)) = listener.accept().await {
                let handshake = acceptor(&certificates).accept(socket);
                connections.spawn(async move {
                    tokio::io::copy_bidirectional(&mut handshake.await?, &mut TcpStream::connect(behind).await?).await
                });
            }
        });
        Self { address, _server: AbortOnDropHandle::new(server) }
    }
}
