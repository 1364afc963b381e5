//! The gRPC server, which makes one call to Consul for each call that it takes.

use std::convert::Infallible;
use std::future::{poll_fn, ready};
use std::net::{Ipv4Addr, SocketAddr};
use std::task::{Context, Poll};

use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, Stream, StreamExt, TryFutureExt, TryStreamExt};
use pillion_envoy::proto::{
    ADS_V2, ADS_V3, DeltaDiscoveryRequest, DeltaDiscoveryResponse, DiscoveryRequest, DiscoveryResponse, TOKEN_HEADER,
};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::body::Body;
use tonic::codegen::Service;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::codegen::http::{self, Uri};
use tonic::server::StreamingService;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{Request, Response, Status, Streaming};
use tonic_prost::ProstCodec;

use super::session::Session;

const CHECK_V2: &str = "/envoy.service.auth.v2.Authorization/Check";
const CHECK_V3: &str = "/envoy.service.auth.v3.Authorization/Check";

/// Serves xDS v3 on a loopback port. Dropping it closes that port.
pub struct XdsTranslator {
    address: SocketAddr,
    _server: AbortOnDropHandle<Result<(), tonic::transport::Error>>,
}

impl XdsTranslator {
    /// `consul` is the agent's gRPC port. The agent may start later, and may restart.
    pub async fn start(consul: SocketAddr) -> anyhow::Result<Self> {
        let consul = Consul(Endpoint::from_shared(format!("http://{consul}"))?.connect_lazy());
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let address = listener.local_addr()?;
        let connections = TcpIncoming::from(listener).with_nodelay(Some(true));
        let server = tokio::spawn(Server::builder().serve_with_incoming(consul, connections));
        Ok(Self { address, _server: AbortOnDropHandle::new(server) })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

#[derive(Clone)]
struct Consul(Channel);

impl Service<http::Request<Body>> for Consul {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let consul = self.clone();
        Box::pin(async move {
            Ok(match request.uri().path() {
                ADS_V3 => tonic::server::Grpc::new(ProstCodec::default()).streaming(DeltaAds(consul), request).await,
                CHECK_V3 => consul.check(request).await.unwrap_or_else(|error| unavailable(&error).into_http()),
                // This includes xDS v2, so that a client that tries both versions settles on v3.
                other => Status::unimplemented(format!("unknown service or method {other}")).into_http(),
            })
        })
    }
}

impl Consul {
    /// Asks whether the intentions allow a connection. Both versions encode this call alike, so it is not decoded.
    async fn check(mut self, mut call: http::Request<Body>) -> Result<http::Response<Body>, tonic::transport::Error> {
        *call.uri_mut() = Uri::from_static(CHECK_V2);
        poll_fn(|context| self.0.poll_ready(context)).await?;
        self.0.call(call).await
    }

    async fn open_ads(
        self,
        requests: Request<impl Stream<Item = DiscoveryRequest> + Send + 'static>,
    ) -> Result<Streaming<DiscoveryResponse>, Status> {
        let mut client = tonic::client::Grpc::new(self.0);
        client.ready().await.map_err(|error| unavailable(&error))?;
        let response = client.streaming(requests, PathAndQuery::from_static(ADS_V2), ProstCodec::default()).await?;
        Ok(response.into_inner())
    }
}

fn unavailable(error: &tonic::transport::Error) -> Status {
    Status::unavailable(format!("the xDS translator cannot reach Consul: {error}"))
}

type Responses = BoxStream<'static, Result<DeltaDiscoveryResponse, Status>>;

struct DeltaAds(Consul);

impl StreamingService<DeltaDiscoveryRequest> for DeltaAds {
    type Response = DeltaDiscoveryResponse;
    type ResponseStream = Responses;
    type Future = BoxFuture<'static, Result<Response<Responses>, Status>>;

    fn call(&mut self, call: Request<Streaming<DeltaDiscoveryRequest>>) -> Self::Future {
        let mut responses = translate(self.0.clone(), call);
        async move {
            // Consul sends not even its headers before its first response, and a client can tell.
            let Some(first) = responses.try_next().await? else { return Ok(Response::new(stream::empty().boxed())) };
            Ok(Response::new(stream::iter([Ok(first)]).chain(responses).boxed()))
        }
        .boxed()
    }
}

enum Event {
    FromClient(DeltaDiscoveryRequest),
    FromConsul(DiscoveryResponse),
    Closed,
}

/// Joins the client's stream to a new one to Consul, until either side ends or fails.
fn translate(consul: Consul, call: Request<Streaming<DeltaDiscoveryRequest>>) -> Responses {
    // This queue stays short: it gets one request for each type, and then one for each of Consul's responses.
    let (to_consul, queue) = mpsc::unbounded_channel();
    let mut upstream = Request::new(UnboundedReceiverStream::new(queue));
    if let Some(token) = call.metadata().get(TOKEN_HEADER) {
        upstream.metadata_mut().insert(TOKEN_HEADER, token.clone());
    }
    let closed = || stream::iter([Ok(Event::Closed)]);
    let from_client = call.into_inner().map_ok(Event::FromClient).chain(closed());
    let from_consul = consul.open_ads(upstream).try_flatten_stream().map_ok(Event::FromConsul).chain(closed());

    let mut session = Session::default();
    let mut handle = move |event| {
        let outgoing = match event {
            Event::FromClient(request) => session.on_request(request),
            Event::FromConsul(response) => session
                .on_response(response)
                .map_err(|error| Status::internal(format!("the xDS translator failed: {error:#}")))?,
            Event::Closed => return Ok(None),
        };
        if let Some(request) = outgoing.to_consul {
            // If Consul has ended the stream, its status is the next event.
            let _ = to_consul.send(request);
        }
        Ok(outgoing.to_client)
    };
    stream::select(from_client, from_consul)
        .take_while(|event| ready(!matches!(event, Ok(Event::Closed))))
        .try_filter_map(move |event| ready(handle(event)))
        .boxed()
}
