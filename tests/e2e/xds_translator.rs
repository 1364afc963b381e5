//! What a client other than Envoy sees at `Mesh::grpc_address`. With a Consul that needs no translator, the same tests
//! show that Consul's own server answers alike.

use pillion_local::Port;
use pillion_tests::{Mesh, PATIENCE, World};
use prost::Message;
use serde_json::json;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::transport::Endpoint;
use tonic::{Code, Request, Status, Streaming};

const DELTA_ADS: &str = "/envoy.service.discovery.v3.AggregatedDiscoveryService/DeltaAggregatedResources";
const CLUSTERS: &str = "type.googleapis.com/envoy.config.cluster.v3.Cluster";
const ENDPOINTS: &str = "type.googleapis.com/envoy.config.endpoint.v3.ClusterLoadAssignment";
const LISTENERS: &str = "type.googleapis.com/envoy.config.listener.v3.Listener";

#[derive(Message)]
struct Node {
    #[prost(string, tag = "1")]
    id: String,
}

#[derive(Message)]
struct DeltaRequest {
    #[prost(message, optional, tag = "1")]
    node: Option<Node>,
    #[prost(string, tag = "2")]
    type_url: String,
    #[prost(string, tag = "6")]
    response_nonce: String,
}

#[derive(Message)]
struct DeltaResponse {
    #[prost(message, repeated, tag = "2")]
    resources: Vec<Resource>,
    #[prost(string, tag = "4")]
    type_url: String,
    #[prost(string, tag = "5")]
    nonce: String,
    #[prost(string, repeated, tag = "6")]
    removed_resources: Vec<String>,
}

#[derive(Message)]
struct Resource {
    #[prost(string, tag = "3")]
    name: String,
}

/// A stream for the sidecar of `web`, whose headers have arrived.
struct Stream {
    requests: mpsc::UnboundedSender<DeltaRequest>,
    responses: Streaming<DeltaResponse>,
}

impl Stream {
    /// Subscribes to each of `types` as a wildcard.
    async fn open(grpc: std::net::SocketAddr, token: String, types: &[&str]) -> Result<Self, Status> {
        let (requests, queue) = mpsc::unbounded_channel();
        let mut node = Some(Node { id: "web-sidecar-proxy".into() });
        for &type_url in types {
            requests.send(DeltaRequest { node: node.take(), type_url: type_url.into(), ..Default::default() }).unwrap();
        }
        let mut call = Request::new(UnboundedReceiverStream::new(queue));
        call.metadata_mut().insert("x-consul-token", token.parse().unwrap());
        let channel = Endpoint::from_shared(format!("http://{grpc}")).unwrap().connect().await.unwrap();
        let mut client = tonic::client::Grpc::new(channel);
        client.ready().await.unwrap();
        let response = client.streaming(call, DELTA_ADS.parse().unwrap(), tonic_prost::ProstCodec::default());
        let responses = tokio::time::timeout(PATIENCE, response).await.expect("the stream stayed silent")?.into_inner();
        Ok(Self { requests, responses })
    }

    /// Reads and acknowledges responses until one `holds`.
    async fn until(&mut self, mut holds: impl FnMut(&DeltaResponse) -> bool) {
        loop {
            let next = tokio::time::timeout(PATIENCE, self.responses.message()).await;
            let response = next.expect("the stream stayed silent").unwrap().unwrap();
            let ack = DeltaRequest {
                node: None,
                type_url: response.type_url.clone(),
                response_nonce: response.nonce.clone(),
            };
            self.requests.send(ack).unwrap();
            if holds(&response) {
                return;
            }
        }
    }
}

impl DeltaResponse {
    fn has(&self, type_url: &str, prefix: &str) -> bool {
        self.type_url == type_url && self.resources.iter().any(|resource| resource.name.starts_with(prefix))
    }
}

/// No Envoy runs in these tests, so nothing binds the sidecar's ports.
async fn register_web(world: &World, port: &Port, upstream: &str) {
    let proxy = json!({"Upstreams": [{"DestinationName": upstream, "LocalBindPort": 1}]});
    let sidecar = json!({"Port": port.number, "Proxy": proxy, "Check": {"TTL": "1h"}});
    let service = json!({"Name": "web", "Port": 2, "Connect": {"SidecarService": sidecar}});
    world.consul.put("agent/service/register", &service).await;
}

#[tokio::test]
async fn a_wildcard_gets_every_resource_of_its_type_and_then_the_changes() {
    let (world, port) = (World::with_acls().await, Port::reserve().unwrap());
    let mesh = Mesh::on(&world).await;
    let open = async |types| Stream::open(mesh.grpc_address(), world.consul.token.clone(), types).await.unwrap();
    register_web(&world, &port, "db").await;

    let mut stream = open(&[LISTENERS, ENDPOINTS]).await;
    let (mut has_listener, mut has_endpoints) = (false, false);
    stream
        .until(|response| {
            assert_ne!(response.type_url, CLUSTERS);
            has_listener |= response.has(LISTENERS, "public_listener:");
            has_endpoints |= response.has(ENDPOINTS, "db.");
            has_listener && has_endpoints
        })
        .await;

    let mut stream = open(&[CLUSTERS]).await;
    stream.until(|response| response.has(CLUSTERS, "db.")).await;
    register_web(&world, &port, "cache").await;
    let (mut is_added, mut is_removed) = (false, false);
    stream
        .until(|response| {
            assert!(!response.has(CLUSTERS, "local_app"), "a cluster that had not changed was sent again");
            is_added |= response.has(CLUSTERS, "cache.");
            is_removed |= response.removed_resources.iter().any(|name| name.starts_with("db."));
            is_added && is_removed
        })
        .await;
}

#[tokio::test]
async fn consuls_refusals_pass_through() {
    let (world, port) = (World::with_acls().await, Port::reserve().unwrap());
    let mesh = Mesh::on(&world).await;
    register_web(&world, &port, "db").await;
    let other = world.service_identity("other").await;
    let unknown = "00000000-1111-4222-8333-444444444444";
    for (token, code) in
        [(other["SecretID"].as_str().unwrap(), Code::PermissionDenied), (unknown, Code::Unauthenticated)]
    {
        let refusal = Stream::open(mesh.grpc_address(), token.into(), &[CLUSTERS]).await.err();
        assert_eq!(refusal.map(|status| status.code()), Some(code));
    }
}

#[tokio::test]
async fn a_stream_stays_silent_until_its_proxy_is_registered() {
    let (world, port) = (World::with_acls().await, Port::reserve().unwrap());
    let mesh = Mesh::on(&world).await;
    let opening = tokio::spawn(Stream::open(mesh.grpc_address(), world.consul.token.clone(), &[CLUSTERS]));
    let opening = AbortOnDropHandle::new(opening);
    // These round trips to Consul give the stream time to be answered, should it wrongly be.
    for name in ["one", "two", "three"] {
        world.consul.get(&format!("agent/connect/ca/leaf/{name}")).await;
    }
    assert!(!opening.is_finished());
    register_web(&world, &port, "db").await;
    opening.await.unwrap().unwrap().until(|response| response.has(CLUSTERS, "local_app")).await;
}
