//! Clients of a leaf node, whose streams are in the hub's JetStream domain.

use pillion_local::provision::{Dependency, NATS_NEWEST, NATS_OLDEST};
use pillion_local::{NatsServer, Port};
use pillion_tests::{Client, World, assert_has, eventually, program};
use serde_json::json;

use crate::gitops::cli;

/// Gives a server's users, who have only what `pillion permissions` prints. A client with no name may do anything.
async fn users(world: &World) -> String {
    let mut users = String::from("{ user: test, password: unused }\n");
    for role in ["admin", "subscriber", "resolver"] {
        let printed = cli(world, &format!("permissions {role} --js-domain hub -o nats"), "").await.exits(0).out;
        users += &format!("{{ user: {role}, password: word\n{printed}}}\n");
    }
    format!("no_auth_user: test\nauthorization {{ users = [\n{users}] }}")
}

async fn roles_work_through_a_leaf(nats: &Dependency) {
    let mut world = World::on(nats).await;
    let (port, users) = (Port::reserve().unwrap(), users(&world).await);
    let mut leaf = NatsServer::new(&program(nats), world.directory()).unwrap();
    (world.nats.domain, leaf.domain) = ("hub".into(), "edge".into());
    world.nats.config = format!("{users}\nleafnodes {{ listen: \"{}\" }}", port.address());
    leaf.config = format!("{users}\nleafnodes {{ remotes = [{{ url: \"nats://test:unused@{}\" }}] }}", port.address());
    world.restart_nats().await;
    leaf.start().await.unwrap();
    let at_leaf = Client::connect(&leaf.url()).await;
    eventually("the link", async || at_leaf.request("$JS.hub.API.INFO", b"").await).await;
    let as_user = async |user: &str, url: String, line: &str, input: &str| {
        cli(&world, &format!("{line} --js-domain hub --user {user} --password word --nats {url}"), input).await
    };

    as_user("admin", leaf.url(), "setup", "").await.exits(0);
    assert_eq!(as_user("admin", leaf.url(), "setup", "").await.exits(0).out.matches("unchanged").count(), 5);
    assert_has(as_user("admin", leaf.url(), "setup --replicas 3", "").await.exits(2).err, "needs a NATS cluster");
    assert_eq!(at_leaf.request("$JS.API.INFO", b"").await.unwrap()["streams"], 0);
    let resolver = world.service("resolver", &["resolver"]).with("NATS_URL", leaf.url()).with("NATS_JS_DOMAIN", "hub");
    let _resolver = resolver.with("NATS_USER", "resolver").with("NATS_PASSWORD", "word").up().await;
    let image = json!({"kind": "image", "scope": "n1", "name": "a", "spec": {"verify": "off", "versions": ["1.30.1"]}});
    as_user("admin", leaf.url(), "apply -f - --wait", &image.to_string()).await.exits(0);

    // The same flags and permissions serve on the hub, which checks a subject only once it has taken the domain out.
    for url in [leaf.url(), world.nats.url()] {
        assert_has(as_user("subscriber", url, "get image n1 a", "").await.exits(0).out, "v1.30.1");
    }
    // A snapshot this large goes on only if its flow control is answered across the link.
    for index in 0..40 {
        let service = json!({"name": "p", "tags": ["x".repeat(100_000)]});
        at_leaf.apply(&format!("proxy.n1.p{index}"), &json!({"services": [service]})).await;
    }
    let listed = as_user("subscriber", leaf.url(), "export proxy -o json", "").await.exits(0);
    assert_eq!(listed.json().as_array().unwrap().len(), 40);
    as_user("admin", leaf.url(), "delete image n1 a --wait", "").await.exits(0);
    as_user("admin", leaf.url(), "gc --older-than 0s", "").await.exits(0);
    // Both servers write to one log.
    assert_eq!(world.violations(), [""; 0]);

    for url in [leaf.url(), world.nats.url()] {
        assert_has(as_user("subscriber", url, "setup --replicas 1", "").await.exits(1).err, "API.STREAM.UPDATE");
    }
}

#[tokio::test]
async fn commands_and_services_reach_the_hubs_domain_with_the_permissions_that_are_printed() {
    futures::join!(roles_work_through_a_leaf(&NATS_OLDEST), roles_work_through_a_leaf(&NATS_NEWEST));
}
