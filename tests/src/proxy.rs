//! A proxy that cuts, delays and drops, for TCP and for unix sockets.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Fault {
    #[default]
    None,
    /// Closes every connection, and each new one.
    Cut,
    /// Holds each reply back for this long.
    Delay(Duration),
    /// Holds back the requests that have this text, until the fault changes.
    Hold(&'static str),
    /// Requests arrive. Replies vanish, and the connections stay open.
    DropReplies,
    /// A request that has this text arrives, and its connection is closed in place of a reply.
    LoseReplyTo(&'static str),
}

#[derive(Default)]
struct Shared {
    fault: watch::Sender<Fault>,
    sent: Mutex<Vec<u8>>,
    struck: AtomicUsize,
    open: AtomicUsize,
    most_open: AtomicUsize,
}

pub struct FaultProxy {
    /// Where it listens: `IP:PORT`, or a socket's path.
    pub address: String,
    shared: Arc<Shared>,
    _server: AbortOnDropHandle<()>,
}

impl FaultProxy {
    pub async fn tcp(target: SocketAddr) -> Self {
        Self::tcp_at(0, target).await
    }

    pub async fn tcp_at(port: u16, target: SocketAddr) -> Self {
        let (listener, shared) = (TcpListener::bind(("127.0.0.1", port)).await.unwrap(), Arc::<Shared>::default());
        let (address, state) = (listener.local_addr().unwrap().to_string(), shared.clone());
        let server = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                let state = state.clone();
                connections.spawn(async move {
                    let server = TcpStream::connect(target).await?;
                    client.set_nodelay(true).and(server.set_nodelay(true))?;
                    state.relay(client, server).await
                });
            }
        });
        Self { address, shared, _server: AbortOnDropHandle::new(server) }
    }

    pub fn unix(path: &Path, target: PathBuf) -> Self {
        let (listener, shared) = (UnixListener::bind(path).unwrap(), Arc::<Shared>::default());
        let state = shared.clone();
        let server = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                let (state, target) = (state.clone(), target.clone());
                connections.spawn(async move { state.relay(client, UnixStream::connect(target).await?).await });
            }
        });
        Self { address: path.display().to_string(), shared, _server: AbortOnDropHandle::new(server) }
    }

    pub fn set(&self, fault: Fault) {
        self.shared.fault.send_replace(fault);
    }

    /// How often clients have sent this text.
    pub fn count(&self, text: &str) -> usize {
        self.sent().matches(text).count()
    }

    /// All that clients have sent.
    pub fn sent(&self) -> String {
        String::from_utf8_lossy(&self.shared.sent.lock()).into()
    }

    pub fn connections(&self) -> usize {
        self.shared.open.load(Ordering::Relaxed)
    }

    /// The most connections that were open at once.
    pub fn most_connections(&self) -> usize {
        self.shared.most_open.load(Ordering::Relaxed)
    }

    /// How often a fault has held, delayed or dropped something.
    pub fn strikes(&self) -> usize {
        self.shared.struck.load(Ordering::Relaxed)
    }
}

impl Shared {
    async fn relay(&self, client: impl AsyncRead + AsyncWrite, server: impl AsyncRead + AsyncWrite) -> io::Result<()> {
        let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
            (tokio::io::split(client), tokio::io::split(server));
        let (doomed, strike) = (AtomicBool::new(false), || self.struck.fetch_add(1, Ordering::Relaxed));
        let requests = async {
            let mut buffer = vec![0; 1 << 16];
            while let count @ 1.. = from_client.read(&mut buffer).await? {
                let (chunk, fault) = (&buffer[..count], *self.fault.borrow());
                let has = |text| String::from_utf8_lossy(chunk).contains(text);
                match fault {
                    Fault::LoseReplyTo(text) if has(text) => doomed.store(true, Ordering::Relaxed),
                    Fault::Hold(text) if has(text) => {
                        strike();
                        let _ = self.fault.subscribe().wait_for(|now| *now != fault).await.map(drop);
                    }
                    _ => {}
                }
                self.sent.lock().extend(chunk);
                to_server.write_all(chunk).await?;
            }
            Ok(())
        };
        let replies = async {
            let mut buffer = vec![0; 1 << 16];
            while let count @ 1.. = from_server.read(&mut buffer).await? {
                let fault = *self.fault.borrow();
                match fault {
                    _ if doomed.load(Ordering::Relaxed) => {
                        strike();
                        break;
                    }
                    Fault::DropReplies => {
                        strike();
                        continue;
                    }
                    Fault::Delay(delay) => {
                        strike();
                        tokio::time::sleep(delay).await;
                    }
                    _ => {}
                }
                to_client.write_all(&buffer[..count]).await?;
            }
            Ok(())
        };
        let mut faults = self.fault.subscribe();
        self.most_open.fetch_max(self.open.fetch_add(1, Ordering::Relaxed) + 1, Ordering::Relaxed);
        let ended = tokio::select! {
            biased;
            _ = faults.wait_for(|fault| *fault == Fault::Cut) => Ok(()),
            ended = requests => ended,
            ended = replies => ended,
        };
        self.open.fetch_sub(1, Ordering::Relaxed);
        ended
    }
}
