//! Serving `/metrics`, `/healthz` and `/readyz`.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use http_body_util::Full;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::Runtime;

const MAX_CONNECTIONS: usize = 64;
const DEADLINE: Duration = Duration::from_secs(10);

/// What a program says of itself over HTTP.
pub trait Probes: Clone + Send + Sync + 'static {
    /// Says why the program is not ready, if it is not.
    fn problem(&self) -> impl Future<Output = Option<String>> + Send;

    fn metrics(&self) -> String;
}

impl Probes for Runtime {
    async fn problem(&self) -> Option<String> {
        let mut problems = Vec::from_iter([self.bus.problem(), self.health.problem()].into_iter().flatten());
        problems.dedup();
        (!problems.is_empty()).then(|| problems.join("\n"))
    }

    fn metrics(&self) -> String {
        self.metrics.render()
    }
}

/// Starts to serve in the background.
pub async fn serve_probes(address: SocketAddr, probes: impl Probes) -> anyhow::Result<()> {
    let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address} (--http)"))?;
    tokio::spawn(serve(listener, probes));
    Ok(())
}

async fn serve(listener: TcpListener, probes: impl Probes) {
    let mut connections = JoinSet::new();
    loop {
        while connections.try_join_next().is_some() {}
        if connections.len() >= MAX_CONNECTIONS {
            connections.join_next().await;
        }
        let Ok((socket, _)) = listener.accept().await else {
            // The process is most likely out of descriptors, and trying again at once would spin.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let probes = probes.clone();
        let answer = service_fn(move |request: Request<_>| {
            let probes = probes.clone();
            async move { Ok::<_, Infallible>(respond(&probes, request.uri().path()).await) }
        });
        let connection = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(socket), answer);
        connections.spawn(tokio::time::timeout(DEADLINE, connection));
    }
}

async fn respond(probes: &impl Probes, path: &str) -> Response<Full<Bytes>> {
    const TEXT: &str = "text/plain; charset=utf-8";
    const METRICS: &str = "text/plain; version=0.0.4; charset=utf-8";
    let (status, content_type, body) = match path {
        "/metrics" => (StatusCode::OK, METRICS, probes.metrics()),
        "/healthz" => (StatusCode::OK, TEXT, "ok\n".into()),
        "/readyz" => match probes.problem().await {
            None => (StatusCode::OK, TEXT, "ok\n".into()),
            Some(problem) => (StatusCode::SERVICE_UNAVAILABLE, TEXT, problem + "\n"),
        },
        _ => (StatusCode::NOT_FOUND, TEXT, "try /metrics, /healthz or /readyz\n".into()),
    };
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
