//! Serving `/metrics`, `/healthz` and `/readyz`.

use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::Runtime;

const MAX_CONNECTIONS: usize = 64;
const DEADLINE: Duration = Duration::from_secs(10);

pub(crate) async fn serve(listener: TcpListener, runtime: Runtime) {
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
        let runtime = runtime.clone();
        let answer =
            service_fn(move |request| std::future::ready(Ok::<_, Infallible>(respond(&runtime, request.uri().path()))));
        let connection = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(socket), answer);
        connections.spawn(tokio::time::timeout(DEADLINE, connection));
    }
}

fn respond(runtime: &Runtime, path: &str) -> Response<Full<Bytes>> {
    const TEXT: &str = "text/plain; charset=utf-8";
    const METRICS: &str = "text/plain; version=0.0.4; charset=utf-8";
    let (status, content_type, body) = match path {
        "/metrics" => (StatusCode::OK, METRICS, runtime.metrics.render()),
        "/healthz" => (StatusCode::OK, TEXT, "ok\n".into()),
        "/readyz" => {
            let mut problems = Vec::from_iter([runtime.bus.problem(), runtime.health.problem()].into_iter().flatten());
            problems.dedup();
            if problems.is_empty() {
                (StatusCode::OK, TEXT, "ok\n".into())
            } else {
                (StatusCode::SERVICE_UNAVAILABLE, TEXT, problems.join("\n") + "\n")
            }
        }
        _ => (StatusCode::NOT_FOUND, TEXT, "try /metrics, /healthz or /readyz\n".into()),
    };
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
