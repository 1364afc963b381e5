//! A fake HTTP server, for faults and for servers that cannot be had.

use std::pin::pin;
use std::sync::Arc;

use futures::StreamExt;
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::AbortOnDropHandle;

pub struct FakeHttp {
    /// `IP:PORT`.
    pub address: String,
    requests: Arc<Mutex<Vec<String>>>,
    _server: AbortOnDropHandle<()>,
}

/// The request is empty if the client gave up between connecting and asking.
async fn read_request(socket: TcpStream) -> (BufReader<TcpStream>, String) {
    let (mut socket, mut request) = (BufReader::new(socket), String::new());
    while socket.read_line(&mut request).await.unwrap_or(0) > 2 {}
    let length = request.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let _ = (&mut socket).take(length.unwrap_or(0)).read_to_string(&mut request).await;
    (socket, request)
}

impl FakeHttp {
    /// `answer` gets each request's text, and the server's own address. It gives a status, more header lines and a body.
    pub async fn start(answer: impl Fn(&str, &str) -> (u16, String, String) + Send + 'static) -> Self {
        let (listener, requests) =
            (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::<Mutex<Vec<String>>>::default());
        let (address, log) = (listener.local_addr().unwrap().to_string(), requests.clone());
        let own = address.clone();
        let server = tokio::spawn(async move {
            // A client may open a connection and leave it idle, which must not hold up its others.
            let accept = async |listener: TcpListener| Some((listener.accept().await.ok()?.0, listener));
            let mut arrivals = pin!(futures::stream::unfold(listener, accept).map(read_request).buffer_unordered(1024));
            while let Some((mut socket, request)) = arrivals.next().await {
                if request.is_empty() {
                    continue;
                }
                let (status, headers, body) = answer(&request, &own);
                log.lock().push(request);
                let headers: String = headers.lines().map(|line| format!("{line}\r\n")).collect();
                let _ = socket
                    .write_all(format!("HTTP/1.1 {status} x\r\nconnection: close\r\n{headers}\r\n{body}").as_bytes())
                    .await;
            }
        });
        Self { address, requests, _server: AbortOnDropHandle::new(server) }
    }

    pub fn requests(&self) -> Vec<String> {
        self.requests.lock().clone()
    }
}
