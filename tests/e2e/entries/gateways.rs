//! API gateways: what `ready` means for them, and the way to them from an ingress.

use pillion_tests::{FakeEnterprise, World, assert_has};
use serde_json::{Value, json};

use super::*;

fn front(listeners: Value) -> Value {
    json!({"Kind": "api-gateway", "Name": "front", "Listeners": listeners})
}

fn listener(name: &str, port: u16, protocol: &str) -> Value {
    json!({"Name": name, "Port": port, "Protocol": protocol})
}

fn http_route(section: &str, services: &[&str]) -> Value {
    let services = Value::from_iter(services.iter().map(|name| json!({"Name": name})));
    json!({"Kind": "http-route", "Name": "shop", "Parents": [{"Name": "front", "SectionName": section}], "Rules": [{"Services": services}]})
}

fn tcp_route(name: &str) -> Value {
    json!({"Kind": "tcp-route", "Name": name, "Parents": [{"Name": "front"}], "Services": [{"Name": name}]})
}

async fn until_state(world: &World, entry: &Value, word: &str) -> Value {
    world.bus.status_where(&key(entry), |status| status["state"] == word || status["reason"] == word).await
}

#[tokio::test]
async fn a_route_is_ready_only_while_it_is_bound() {
    let (world, _writer) = start().await;
    if lacks_api_gateways(&world) {
        return;
    }
    let (route, gateway) = (http_route("web", &["api"]), front(json!([listener("web", 80, "http")])));
    assert_has(&apply_until(&world, &route, "NotAccepted").await["message"], "needs the api-gateway `front`");
    apply_until(&world, &gateway, "ready").await;
    apply_until(&world, &defaults("api", "http"), "ready").await;
    let conditions = until_state(&world, &route, "ready").await["result"]["conditions"].take();
    assert_eq!(
        json!([conditions[1]["type"], conditions[1]["status"], conditions[1]["listener"]]),
        json!(["Bound", "True", "web"])
    );

    // Just after each of these writes, Consul still has the good conditions of the version before.
    let heard = world.bus.listen().await;
    let mut narrow = route.clone();
    narrow["Parents"][0]["Name"] = "back".into();
    for broken in [http_route("absent", &["api"]), http_route("web", &["db", "api"]), http_route("web", &[]), narrow] {
        let status = world.bus.apply(&key(&route), &json!({"entry": broken})).await;
        world.bus.status_where(&key(&route), |one| one["generation"] == status && !one["reason"].is_null()).await;
        apply_until(&world, &route, "ready").await;
        assert_eq!(heard.count(|one| one["generation"] == status && one["state"] == "ready"), 0, "{broken}");
    }
    world.bus.delete_and_wait(&key(&gateway)).await;
    assert_has(&until_state(&world, &route, "stalled").await["message"], "GatewayNotFound");
}

#[tokio::test]
async fn two_routes_on_a_tcp_listener_and_a_missing_certificate_are_not_ready_and_heal() {
    let (world, _writer) = start().await;
    if lacks_api_gateways(&world) {
        return;
    }
    let mut secure = listener("tls", 443, "http");
    secure["TLS"] = json!({"Certificates": [{"Name": "absent"}]});
    assert_has(&apply_until(&world, &front(json!([secure])), "stalled").await["message"], "InvalidCertificateRef");

    let gateway = front(json!([listener("db", 5432, "tcp")]));
    apply_until(&world, &gateway, "ready").await;
    apply_until(&world, &tcp_route("one"), "ready").await;
    assert_has(&apply_until(&world, &tcp_route("two"), "stalled").await["message"], "both on the listener `db`");
    until_state(&world, &gateway, "NotAccepted").await;
    world.bus.delete_and_wait(&key(&tcp_route("two"))).await;
    for entry in [gateway, tcp_route("one")] {
        until_state(&world, &entry, "ready").await;
    }
}

/// Consul takes the two together, calls the route bound, and from then on sends the gateway nothing.
#[tokio::test]
async fn a_service_that_shares_a_rule_gets_no_splitter_in_either_order() {
    let (world, _writer) = start().await;
    if lacks_api_gateways(&world) {
        return;
    }
    let splitter =
        json!({"Kind": "service-splitter", "Name": "b", "Splits": [{"Weight": 50, "Service": "a"}, {"Weight": 50}]});
    let (shared, alone) = (http_route("web", &["a", "b"]), http_route("web", &["b"]));
    for entry in
        [defaults("a", "http"), defaults("b", "http"), front(json!([listener("web", 80, "http")])), shared.clone()]
    {
        apply_until(&world, &entry, "ready").await;
    }
    assert_has(&apply_until(&world, &splitter, "EntryBlocked").await["message"], "a rule of its own");
    assert_eq!(world.consul.get("config/service-splitter").await, json!([]));
    apply_until(&world, &alone, "ready").await;
    until_state(&world, &splitter, "ready").await;
    assert_has(&apply_until(&world, &shared, "EntryBlocked").await["message"], "a rule of its own");

    world.bus.delete_and_wait(&key(&splitter)).await;
    until_state(&world, &shared, "ready").await;
    world.consul.put("config", &splitter).await;
    assert_has(&until_state(&world, &shared, "NotAccepted").await["message"], "`b` is split both");
}

/// The test does what Consul's controller would.
#[tokio::test]
async fn on_the_fake_a_route_is_ready_only_with_conditions_that_fit_this_version() {
    let (world, consul) = (World::new().await, FakeEnterprise::start().await);
    let _writer = writer(&world).with("CONSUL_HTTP_ADDR", consul.api.address).up().await;
    let judge = async |status: &str| {
        let mut route = consul.entry("tcp-route", "default/default/db");
        route["Status"] = json!({"Conditions": [{"Type": "Bound", "Status": status, "Reason": "Its words", "Resource": {"Name": "front"}}]});
        consul.api.put("config", &route).await;
    };
    let route = tcp_route("db");
    consul.api.put("config", &front(json!([listener("db", 5432, "tcp")]))).await;
    assert_has(&apply_until(&world, &route, "NotAccepted").await["message"], "yet to judge");
    judge("False").await;
    world.bus.status_where(&key(&route), |status| status["message"].to_string().contains("Its words")).await;
    let routes = json!([{"Name": "db", "Routes": [{"Kind": "tcp-route", "Name": "db"}]}]);
    consul.api.put("config", &json!({"Kind": "bound-api-gateway", "Name": "front", "Listeners": routes})).await;
    // A write that only prompts the controller drops the conditions on this fake.
    pillion_tests::until("ready", async || {
        judge("True").await;
        world.bus.status(&key(&route)).await.unwrap()["state"] == "ready"
    })
    .await;

    consul.api.put("config", &front(json!([listener("db", 80, "http")]))).await;
    assert_has(&until_state(&world, &route, "NotAccepted").await["message"], "no listener that fits");
}

#[tokio::test]
async fn migrate_prints_what_does_the_same_and_lists_all_that_does_not() {
    let (world, consul) = (World::new().await, FakeEnterprise::start().await);
    let _writer = writer(&world).with("CONSUL_HTTP_ADDR", consul.api.address).up().await;
    let migrate = async |entry: Value| {
        world.bus.apply_until("ingress.dc1.shop", &json!({"entry": entry, "manage_protocols": true}), "ready").await;
        cli(&world, "migrate ingress shop -o json", "").await
    };
    let api = json!({"Name": "api", "Hosts": ["a.test", "a.test:80"], "RequestHeaders": {"Set": {"x": "y"}}});
    let listeners = json!([{"Port": 80, "Protocol": "http", "Services": [api, {"Name": "web", "Hosts": ["*.test"]}]}, {"Port": 5432, "Services": [{"Name": "db"}]}]);
    let printed = migrate(json!({"Name": "edge", "Listeners": listeners})).await.exits(0).json();
    let names = Vec::from_iter(printed.as_array().unwrap().iter().map(|one| one["name"].as_str().unwrap()));
    let routes = ["http-route.edge-80-api", "http-route.edge-80-web", "tcp-route.edge-5432-db"];
    assert_eq!(names, [&["service-defaults.api", "service-defaults.web"][..], &routes, &["api-gateway.edge"]].concat());
    let [route, wide, gateway] = [2, 3, 5].map(|at| &printed[at]["spec"]["entry"]);
    assert_eq!(route["Rules"], json!([{"Services": [{"Name": "api"}], "Filters": {"Headers": [{"Set": {"x": "y"}}]}}]));
    assert_eq!(
        json!([route["Hostnames"], wide["Hostnames"], gateway["Listeners"][0]["Hostname"]]),
        json!([["a.test"], null, "*.test"])
    );
    cli(&world, "validate -f -", &printed).await.exits(0);

    consul.api.put("config", &json!({"Kind": "service-router", "Name": "api"})).await;
    consul.api.put("config", &json!({"Kind": "service-resolver", "Name": "api", "RequestTimeout": "2m0s"})).await;
    let api = json!({"Name": "api", "MaxConnections": 9, "ResponseHeaders": {"Remove": ["x"]}, "Newer": true});
    let listeners = json!([{"Port": 80, "Protocol": "http", "Services": [api, {"Name": "*"}]}, {"Port": 81, "Protocol": "grpc", "Services": [{"Name": "rpc"}]}]);
    let run = migrate(
        json!({"Name": "edge", "TLS": {"Enabled": true}, "Defaults": {"MaxConnections": 1}, "Listeners": listeners}),
    )
    .await
    .exits(1);
    for gap in [
        "service-router of `api`",
        "`RequestTimeout` in the service-resolver of `api`",
        "`Defaults`",
        "`MaxConnections` of `api`",
        "`ResponseHeaders`",
        "`Newer`",
        "service `*`",
        "speaks grpc",
        "no `Hosts`",
        "no certificate",
    ] {
        assert_has(&run.err, gap);
    }
    let listener = &run.json().as_array().unwrap().last().unwrap()["spec"]["entry"]["Listeners"][0].clone();
    assert_eq!(listener["TLS"]["Certificates"][0]["Name"], "edge-tls");
    let line = format!("migrate ingress edge --from consul --datacenter dc1 --http-addr {}", consul.api.address);
    assert_has(cli(&world, &line, "").await.exits(1).out, "# Not migrated: `Defaults`");
    assert_has(cli(&world, "migrate ingress absent", "").await.exits(1).err, "there is no ingress `absent`");
}
