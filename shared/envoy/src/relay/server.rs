//! Takes Envoy's connections, and the calls on them that may pass.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use h2::server::SendResponse;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::call::Call;
use super::method::Method;
use super::report::{ConnectionReporter, Reporter};
use super::upstream::{CONNECTION_WINDOW, Credentials, SEND_BUFFER, Upstream};
use crate::grpc::{self, RESOURCE_EXHAUSTED, UNIMPLEMENTED};

/// Envoy makes one connection for discovery, and for Consul 1.8 one for each of its threads.
const MAX_CONNECTIONS: usize = 256;
const MAX_CALLS_PER_CONNECTION: u32 = 128;
/// An Envoy has one discovery stream, and so has one that is about to replace it.
const MAX_DISCOVERY_STREAMS: usize = 4;

pub(super) fn start<C: Credentials>(
    listener: UnixListener,
    upstream: Arc<Upstream<C>>,
    reporter: Arc<Reporter>,
) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(serve(listener, upstream, reporter)))
}

async fn serve<C: Credentials>(listener: UnixListener, upstream: Arc<Upstream<C>>, reporter: Arc<Reporter>) {
    let [connections, streams] = [MAX_CONNECTIONS, MAX_DISCOVERY_STREAMS].map(|most| Arc::new(Semaphore::new(most)));
    loop {
        let permit = connections.clone().acquire_owned().await;
        let Ok((socket, _)) = listener.accept().await else {
            // The process is most likely out of descriptors, and trying again at once would spin.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let reporter = Arc::new(ConnectionReporter::new(reporter.clone()));
        let (upstream, streams) = (upstream.clone(), streams.clone());
        tokio::spawn(async move {
            let _permit = permit;
            serve_connection(socket, upstream, reporter, streams).await
        });
    }
}

async fn serve_connection<C: Credentials>(
    socket: UnixStream,
    upstream: Arc<Upstream<C>>,
    reporter: Arc<ConnectionReporter>,
    streams: Arc<Semaphore>,
) -> Result<(), h2::Error> {
    let mut settings = h2::server::Builder::new();
    settings.max_concurrent_streams(MAX_CALLS_PER_CONNECTION).max_header_list_size(16 << 10);
    settings.initial_connection_window_size(CONNECTION_WINDOW).max_send_buffer_size(SEND_BUFFER);
    let (mut connection, mut calls) = (settings.handshake(socket).await?, JoinSet::new());
    while let Some((request, respond)) = connection.accept().await.transpose()? {
        while calls.try_join_next().is_some() {}
        let Some(method) = Method::of(request.uri().path()) else {
            refuse(respond, UNIMPLEMENTED, "the relay passes only xDS");
            continue;
        };
        let is_discovery = method != Method::IntentionCheck;
        let Ok(permit) = streams.clone().try_acquire_many_owned(is_discovery.into()) else {
            refuse(respond, RESOURCE_EXHAUSTED, "the relay has too many discovery streams");
            continue;
        };
        let call = Call::new(method, request, upstream.clone(), is_discovery.then(|| reporter.clone()));
        calls.spawn(async move {
            let _permit = permit;
            call.forward(respond).await
        });
    }
    Ok(())
}

fn refuse(mut respond: SendResponse<Bytes>, code: u32, message: &'static str) {
    let mut response = grpc::response_head();
    response.headers_mut().extend(grpc::status(code, message));
    let _ = respond.send_response(response, true);
}
