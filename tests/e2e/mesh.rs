//! Requests through real Envoys that run from pillion's bootstraps. Consul denies by default, and each proxy has only
//! its own service identity.

use pillion_local::{Port, Process};
use pillion_tests::{
    Application, Mesh, RequestError, Service, World, path_in, request, run, until_answered, until_refused,
};
use serde_json::{Value, json};

/// The ports of one Envoy.
pub(crate) struct Ports {
    pub(crate) public: Port,
    pub(crate) admin: Port,
}

impl Ports {
    pub(crate) fn reserve() -> Self {
        Self { public: Port::reserve().unwrap(), admin: Port::reserve().unwrap() }
    }
}

/// The spec of a service with a sidecar. Its token is the secret of the same name.
pub(crate) fn sidecar(name: &str, application_port: u16, ports: &Ports, proxy: Value) -> Value {
    // Consul's default check would keep the sidecar out of the mesh for up to ten seconds.
    let check = json!({"ttl": "1h", "status": "passing"});
    let sidecar = json!({"port": ports.public.number, "proxy": proxy, "check": check});
    let service = json!({"name": name, "address": "127.0.0.1", "port": application_port, "connect": {"sidecar_service": sidecar}});
    json!({"token": name, "admin_bind": ports.admin.address(), "services": [service]})
}

/// The spec of `client`, whose sidecar leads from `upstream` to `api`. No application stands behind it.
pub(crate) fn client_of_api(ports: &Ports, upstream: &Port, protocol: &str) -> Value {
    let upstream =
        json!({"destination_name": "api", "local_bind_port": upstream.number, "config": {"protocol": protocol}});
    sidecar("client", 1, ports, json!({"upstreams": [upstream]}))
}

pub(crate) async fn start_bootstrap_service(world: &World, mesh: &Mesh) -> Service {
    world.service("bootstrap", &["bootstrap"]).with("CONSUL_GRPC_ADDR", mesh.grpc_address()).up().await
}

pub(crate) async fn envoy_from_the_service(world: &World, mesh: &Mesh, name: &str, spec: &Value) -> Process {
    world.service_identity(name).await;
    let status = world.bus.apply_until(&format!("proxy.n1.{name}"), spec, "ready").await;
    mesh.envoy(name, path_in(&status))
}

async fn envoy_from_once(world: &World, mesh: &Mesh, name: &str, spec: &Value) -> Process {
    world.service_identity(name).await;
    let resource = json!({"kind": "proxy", "scope": "n1", "name": name, "spec": spec});
    let bootstrap = world.path(&format!("{name}.json"));
    let mut once = world.hook("once -");
    once.arg("--output").arg(&bootstrap);
    once.env("CONSUL_GRPC_ADDR", mesh.grpc_address().to_string()).env("PILLION_SECRETS_DIR", world.path("secrets"));
    run(once, resource.to_string().as_bytes()).await.exits(0);
    mesh.envoy(name, bootstrap)
}

/// The request crosses again at the end, which shows that nothing but the intention stopped it.
async fn assert_intentions_decide(world: &World, source: &str, destination: &str, port: &Port, text: &str) {
    world.consul.allow(source, destination).await;
    assert_eq!(until_answered(port.number, None).await, text);
    world.consul.deny(source, destination).await;
    until_refused(port.number, None).await;
    world.consul.allow(source, destination).await;
    assert_eq!(until_answered(port.number, None).await, text);
}

#[tokio::test]
async fn a_request_crosses_two_envoys_from_the_service_until_an_intention_denies_it() {
    let world = World::with_acls().await;
    let mesh = Mesh::on(&world).await;
    let _bootstrap = start_bootstrap_service(&world, &mesh).await;
    let application = Application::start("hello").await;
    let (api, client, upstream) = (Ports::reserve(), Ports::reserve(), Port::reserve().unwrap());
    let _api = envoy_from_the_service(&world, &mesh, "api", &sidecar("api", application.port, &api, json!({}))).await;
    let _client = envoy_from_the_service(&world, &mesh, "client", &client_of_api(&client, &upstream, "tcp")).await;

    assert_intentions_decide(&world, "client", "api", &upstream, "hello").await;
    assert!(request(api.public.number, None).await.is_err(), "the sidecar's public port took plain text");
}

#[tokio::test]
async fn a_request_crosses_two_envoys_from_once_until_an_intention_denies_it() {
    let world = World::with_acls().await;
    let mesh = Mesh::on(&world).await;
    let application = Application::start("hello").await;
    let (api, client, upstream) = (Ports::reserve(), Ports::reserve(), Port::reserve().unwrap());
    let _api = envoy_from_once(&world, &mesh, "api", &sidecar("api", application.port, &api, json!({}))).await;
    let _client = envoy_from_once(&world, &mesh, "client", &client_of_api(&client, &upstream, "tcp")).await;

    assert_intentions_decide(&world, "client", "api", &upstream, "hello").await;
}

/// No intention changes here. Consul 1.8 checks only new connections, and HTTP sidecars keep theirs open.
#[tokio::test]
async fn a_request_crosses_two_http_sidecars() {
    let world = World::with_acls().await;
    let mesh = Mesh::on(&world).await;
    let _bootstrap = start_bootstrap_service(&world, &mesh).await;
    world.consul.allow("client", "api").await;
    let application = Application::start("hello").await;
    let (api, client, upstream) = (Ports::reserve(), Ports::reserve(), Port::reserve().unwrap());
    let spec = sidecar("api", application.port, &api, json!({"config": {"protocol": "http"}}));
    let _api = envoy_from_the_service(&world, &mesh, "api", &spec).await;
    let _client = envoy_from_the_service(&world, &mesh, "client", &client_of_api(&client, &upstream, "http")).await;

    assert_eq!(until_answered(upstream.number, None).await, "hello");
}

#[tokio::test]
async fn a_request_crosses_an_ingress_gateway_by_tcp_and_by_http() {
    let world = World::with_acls().await;
    let mesh = Mesh::on(&world).await;
    let _bootstrap = start_bootstrap_service(&world, &mesh).await;
    let _ingress = world.service("ingress", &["ingress"]).with("CONSUL_HTTP_TOKEN", &world.consul.token).up().await;
    let [tcp, http] = [(); 2].map(|()| Port::reserve().unwrap());
    let tcp_listener = json!({"port": tcp.number, "protocol": "tcp", "services": [{"name": "api"}]});
    let http_listener = json!({"port": http.number, "protocol": "http", "services": [{"name": "web"}]});
    let ingress = |listeners: Value| json!({"manage_protocols": true, "entry": {"listeners": listeners}});
    world.bus.apply_until("ingress.dc1.edge", &ingress(json!([tcp_listener])), "ready").await;

    let [api, web, edge] = [(); 3].map(|()| Ports::reserve());
    let gateway =
        json!({"kind": "ingress-gateway", "name": "edge", "address": "127.0.0.1", "port": edge.public.number});
    let spec = json!({"token": "edge", "admin_bind": edge.admin.address(), "ready_bind": edge.public.address(), "services": [gateway]});
    let _edge = envoy_from_the_service(&world, &mesh, "edge", &spec).await;
    let application = Application::start("from api").await;
    let _api = envoy_from_the_service(&world, &mesh, "api", &sidecar("api", application.port, &api, json!({}))).await;
    assert_intentions_decide(&world, "edge", "api", &tcp, "from api").await;

    // The running gateway takes up a new listener, which routes by the request's host.
    world.consul.allow("edge", "web").await;
    world.bus.apply_until("ingress.dc1.edge", &ingress(json!([tcp_listener, http_listener])), "ready").await;
    let application = Application::start("from web").await;
    let spec = sidecar("web", application.port, &web, json!({"config": {"protocol": "http"}}));
    let _web = envoy_from_the_service(&world, &mesh, "web", &spec).await;
    assert_eq!(until_answered(http.number, Some("web.ingress.consul")).await, "from web");
    assert_eq!(request(http.number, Some("other.test")).await, Err(RequestError::Status(404, String::new())));

    world.bus.apply_until("ingress.dc1.edge", &ingress(json!([http_listener])), "ready").await;
    until_refused(tcp.number, None).await;
}
