//! What each role may do on NATS, and what is said when it may not. The fault suites cover each service's own.

use pillion_tests::subjects::{Bootstrap, Form, Ingress, Node, Resolver};
use pillion_tests::{Subject, World, assert_has, eventually, until};
use serde_json::json;

async fn restricted() -> World {
    let mut world = World::new().await;
    world.restrict().await;
    world.cli_as("admin", "setup").await.exits(0);
    world
}

fn file(key: &str, spec: serde_json::Value) -> String {
    let parts: Vec<_> = key.splitn(3, '.').collect();
    json!({"kind": parts[0], "scope": parts[1], "name": parts[2], "labels": {"repo": "shop"}, "spec": spec}).to_string()
}

#[tokio::test]
async fn each_command_works_with_the_role_that_the_help_names() {
    let mut world = restricted().await;
    let _ingress = Ingress::start(&mut world).await;
    let (mut node, monitor) =
        (world.service("node", &["node"]).up().await, world.service("monitor", &["monitor"]).up().await);
    world.write("edge.json", file(Ingress::KEY, Ingress::spec(Form::First)));
    assert_has(world.cli_as("subscriber", "diff -f edge.json").await.exits(1).out, "create ingress-gateway");
    for (user, line) in [
        ("publisher", "apply -f edge.json --wait --prune -l repo=shop"),
        ("subscriber", "get"),
        ("subscriber", "get ingress dc1 edge"),
        ("subscriber", "get --stuck 1h"),
        ("subscriber", "diff -f edge.json"),
        ("subscriber", "export"),
        ("subscriber", "services"),
        ("publisher", "node drain n1 --wait"),
        ("publisher", "delete -f edge.json --wait"),
        ("admin", "gc --older-than 0s"),
    ] {
        world.cli_as(user, line).await.exits(0);
    }
    node.stop().await;
    world.cli_as("admin", "node forget n1 --yes").await.exits(0);
    until("the monitor", async || monitor.metric("pillion_fleet_read_timestamp_seconds").await > 0.0).await;
    assert_eq!(world.violations(), [""; 0]);
}

#[tokio::test]
async fn a_command_that_is_denied_says_so() {
    let mut world = World::new().await;
    world.restrict().await;
    world.write("image.json", file(Resolver::KEY, Resolver::spec(Form::First)));
    assert_has(world.cli_as("publisher", "apply -f image.json").await.exits(1).err, "pillion setup");
    world.cli_as("admin", "setup").await.exits(0);
    for (user, line, subject) in [
        ("subscriber", "apply -f image.json", "pillion.desired.image.n1.envoy"),
        ("subscriber", "apply -f image.json --force", "pillion.desired.image.n1.envoy"),
        ("node", "get", "_INBOX."),
        ("node", "watch", "_INBOX."),
        ("node", "services", "_INBOX."),
    ] {
        let said = world.cli_as(user, line).await.exits(1).err;
        assert!(said.contains(subject) || said.contains("$JS.API") || said.contains("$SRV"), "{line}: {said}");
        assert_has(&said, "pillion permissions");
    }
    world.cli_as("publisher", "apply -f image.json").await.exits(0);
    let said = world.cli_as("publisher", "node forget n1 --yes").await.exits(1).err;
    assert_has(said, "$JS.API.STREAM.MSG.DELETE");
}

#[tokio::test]
async fn a_service_names_the_subject_that_it_is_denied_and_heals_when_it_is_given() {
    let mut world = restricted().await;
    world.agent.start().await.unwrap();
    for lacking in ["$JS.API.CONSUMER.CREATE.PILLION_DESIRED", "_INBOX_pillion.resolver", "$KV.pillion_status"] {
        // A list with nothing in it would allow everything, but these leave something in each.
        world.regrant(|subject| !subject.starts_with(lacking)).await;
        let mut resolver = world.service("resolver", &["resolver"]);
        resolver.start();
        let generation = world.bus.apply(Resolver::KEY, &Resolver::spec(Form::First)).await;
        let why = eventually(lacking, async || match resolver.get("/readyz").await {
            Some((503, why)) if why.contains(lacking) => Ok(why),
            other => Err(other),
        })
        .await;
        assert_has(why, "pillion permissions");
        world.regrant(|_| true).await;
        world.bus.reaches(Resolver::KEY, generation, "ready").await;
        resolver.stop().await;
    }
}

#[tokio::test]
async fn a_record_that_may_not_be_written_shows_in_the_status() {
    let mut world = restricted().await;
    let _resolver = Resolver::start(&mut world).await;
    world.regrant(|subject| !subject.starts_with("$KV.pillion_state")).await;
    let status = world.bus.apply_until(Resolver::KEY, &Resolver::spec(Form::First), "NatsDenied").await;
    assert_has(&status["message"], "$KV.pillion_state.image.n1.envoy");
    world.regrant(|_| true).await;
    world.bus.reaches(Resolver::KEY, status["generation"].as_u64().unwrap(), "ready").await;
}

#[tokio::test]
async fn a_nodes_users_reach_nothing_of_another_node() {
    let mut world = restricted().await;
    let _bootstrap = Bootstrap::start(&mut world).await;
    world.bus.apply("proxy.n2.app", &Bootstrap::spec(Form::First)).await;
    world.bus.apply("node.n2.agent", &Node::spec(Form::First)).await;
    let marks = async || (world.bus.write_marks().await, world.bus.stream("PILLION_DESIRED").await["state"].take());
    let before = marks().await;

    let mut publications = vec!["$JS.API.STREAM.MSG.GET.PILLION_DESIRED".to_owned()];
    for key in ["proxy.n2.app", "node.n2.agent", "claim.n2.dir.db", "image.n2.envoy"] {
        let kind = key.split('.').next().unwrap();
        publications.extend([
            format!("pillion.desired.{key}"),
            format!("pillion.status.{key}"),
            format!("$KV.pillion_status.{key}"),
            format!("$KV.pillion_state.{key}"),
            format!("$JS.API.DIRECT.GET.PILLION_DESIRED.pillion.desired.{key}"),
            format!("$JS.API.DIRECT.GET.KV_pillion_status.$KV.pillion_status.{key}"),
            format!("$JS.API.CONSUMER.CREATE.PILLION_DESIRED.{kind}_n1.pillion.desired.{kind}.n2.>"),
            format!("$JS.API.CONSUMER.CREATE.PILLION_DESIRED.{kind}_n1.pillion.desired.>"),
            format!("$JS.API.CONSUMER.CREATE.PILLION_DESIRED.{kind}_n1"),
            format!("$JS.API.CONSUMER.DELETE.PILLION_DESIRED.{kind}_n2"),
        ]);
    }
    publications.extend(["PURGE", "DELETE", "UPDATE"].map(|verb| format!("$JS.API.STREAM.{verb}.KV_pillion_status")));
    let mut subscriptions =
        [">", "pillion.>", "pillion.desired.*.n2.>", "_INBOX.>", "$KV.>"].map(String::from).to_vec();
    // All that the other node's own users may name, and this node's may not.
    let roles = "permissions node bootstrap csi-node --plugin dir -o json --node";
    let theirs = world.cli_as("node", &format!("{roles} n2")).await.exits(0).json();
    for (list, side) in [(&mut publications, "publish"), (&mut subscriptions, "subscribe")] {
        let subjects = theirs["nats"][side].as_array().unwrap().iter().map(|subject| subject.as_str().unwrap());
        list.extend(subjects.filter(|subject| subject.contains("n2")).map(String::from));
    }

    for user in ["node", "bootstrap", "csi-node"] {
        let (client, earlier) = (world.connect_as(user).await.0, world.violations().len());
        let mut held = Vec::new();
        for subject in &subscriptions {
            held.push(client.subscribe(subject.clone()).await.unwrap());
        }
        for subject in &publications {
            client.publish(subject.replace(['*', '>'], "x"), "{}".into()).await.unwrap();
        }
        let all = earlier + subscriptions.len() + publications.len();
        eventually("a denial of each", async || {
            Some(world.violations()).filter(|v| v.len() != all).map_or(Ok(()), Err)
        })
        .await;
    }
    assert_eq!(marks().await, before);
}

#[tokio::test]
async fn a_role_without_its_scope_is_a_wrong_call() {
    let world = World::new().await;
    for (line, words) in [
        ("bootstrap", "needs --node"),
        ("csi-node --node a", "needs --plugin"),
        ("ingress", "needs --datacenter"),
        ("node --node a.>", "--node"),
        ("node --node *", "--node"),
    ] {
        assert_has(world.cli_as("", &format!("permissions {line}")).await.exits(2).err, words);
    }
}
