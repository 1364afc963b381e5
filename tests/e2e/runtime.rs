//! What the runtime gives every service, shown on whichever is handiest.

use pillion_tests::subjects::{Bootstrap, Form, Ingress};
use pillion_tests::suites::converged;
use pillion_tests::{Fault, Subject, World, assert_has, eventually, run, until};
use serde_json::{Value, json};

fn image() -> Value {
    json!({"verify": "off", "versions": ["1.30.1"]})
}

#[tokio::test]
async fn a_service_starts_before_its_servers_and_says_what_it_waits_for() {
    let mut world = World::new().await;
    world.nats.process = None;
    let mut ingress = world.service("ingress", &["ingress", "--log-format", "json"]);
    ingress.start();
    for (awaited, start_consul) in [("ConsulUnreachable", true), ("NATS", false)] {
        eventually(awaited, async || match ingress.get("/readyz").await {
            Some((503, why)) if why.contains(awaited) => Ok(()),
            other => Err(other),
        })
        .await;
        assert_eq!(ingress.get("/healthz").await.unwrap().0, 200);
        if start_consul { world.agent.start().await.unwrap() } else { world.restart_nats().await }
    }
    ingress.ready().await;

    let status = world.bus.apply_until(Ingress::KEY, &Ingress::spec(Form::First), "ready").await;
    assert_eq!(status["format"], 1);
    until("the gauge", async || ingress.metric(r#"pillion_resources{kind="ingress",state="ready"}"#).await == 1.0)
        .await;
    assert_eq!(ingress.metric(r#"pillion_steps_total{kind="ingress",outcome="ok"}"#).await, 1.0);
    ingress.stop().await;
    let lines: Vec<Value> = ingress.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        lines.iter().any(|line| line["message"] == "write the entry `web`" && line["span"]["resource"] == Ingress::KEY)
    );
}

#[tokio::test]
async fn a_first_failure_shows_at_once_and_heals_by_itself() {
    let (world, _ingress, good) = converged::<Ingress>().await;
    world.to_consul.set(Fault::Cut);
    let generation = world.bus.apply(Ingress::KEY, &Ingress::spec(Form::Second)).await;
    let status = world.bus.reaches(Ingress::KEY, generation, "ConsulUnreachable").await;
    assert_eq!(
        json!([status["state"], status["docs"], status["result"]]),
        json!(["reconciling", "pillion explain ConsulUnreachable", good["result"]])
    );
    world.to_consul.set(Fault::None);
    world.bus.reaches(Ingress::KEY, generation, "ready").await;
}

#[tokio::test]
async fn a_tombstone_finishes_before_the_name_is_used_again() {
    let (world, mut ingress, first) = converged::<Ingress>().await;
    world.to_consul.set(Fault::Cut);
    world.bus.reaches(Ingress::KEY, world.bus.delete(Ingress::KEY).await, "ConsulUnreachable").await;
    let generation = world.bus.apply(Ingress::KEY, &Ingress::spec(Form::First)).await;
    assert_eq!(world.bus.reaches(Ingress::KEY, generation, "ConsulUnreachable").await["result"], json!({}));
    ingress.services()[0].stop().await;
    world.to_consul.set(Fault::None);
    assert_eq!(world.consul.gateway_names().await, ["web"]);

    ingress.services()[0].start();
    world.bus.reaches(Ingress::KEY, generation, "ready").await;
    assert!(
        world.consul.get("config/ingress-gateway/web").await["CreateIndex"].as_u64()
            > first["result"]["modify_index"].as_u64()
    );
}

#[tokio::test]
async fn a_server_that_is_behind_does_not_bring_a_deleted_resource_back() {
    let (mut world, mut bootstrap, _) = converged::<Bootstrap>().await;
    let older = world.copy_nats().await;
    let deleted = world.bus.delete_and_wait(Bootstrap::KEY).await;
    let service = &bootstrap.services()[0];
    until("the record to go", async || service.metric("pillion_resources").await == 0.0).await;
    let newer = world.copy_nats().await;

    // An earlier copy of the store stands in for a replica that has yet to catch up.
    world.rewind_nats(&older).await;
    world.bus.status_where(Bootstrap::KEY, |status| status["reason"] == "Rewound").await;
    assert_eq!(world.consul.service_ids().await, [""; 0]);
    let connections = service.log().matches("serving").count();
    world.rewind_nats(&newer).await;
    until("a new watch", async || service.log().matches("serving").count() > connections).await;
    until("nothing to be left", async || service.metric("pillion_resources").await == 0.0).await;
    assert_eq!((world.bus.status(Bootstrap::KEY).await, world.consul.service_ids().await), (Ok(deleted), Vec::new()));
}

#[tokio::test]
async fn an_orphan_is_left_as_it_is_and_keeps_its_labels() {
    let (world, bootstrap, _) = converged::<Bootstrap>().await;
    let labelled = json!({"spec": Bootstrap::spec(Form::First), "labels": {"repo": "shop"}});
    world.bus.reaches(Bootstrap::KEY, world.bus.send(Bootstrap::KEY, &labelled).await, "ready").await;
    let generation = world.bus.send(Bootstrap::KEY, &json!({"deleted": true, "orphan": true})).await;
    assert_eq!(world.bus.reaches(Bootstrap::KEY, generation, "deleted").await["labels"], labelled["labels"]);
    until("the record to go", async || !world.path("state/bootstrap/records").join(Bootstrap::KEY).exists()).await;
    bootstrap.check(&world, Some(Form::First)).await.unwrap();

    let rejected =
        world.bus.reaches(Bootstrap::KEY, world.bus.send_bytes(Bootstrap::KEY, b"?").await, "rejected").await;
    assert_eq!(rejected["enforced"], json!({"generation": generation, "state": "deleted"}));
}

#[tokio::test]
async fn a_second_resource_for_the_same_thing_waits_its_turn() {
    let (world, _ingress, _) = converged::<Ingress>().await;
    let generation = world.bus.apply("ingress.dc1.WEB", &json!({"entry": {}, "adopt": true})).await;
    assert_has(&world.bus.reaches("ingress.dc1.WEB", generation, "Conflict").await["message"], "ingress dc1 edge");
    world.bus.delete_and_wait(Ingress::KEY).await;
    world.bus.reaches("ingress.dc1.WEB", generation, "ready").await;
    assert_eq!(world.consul.gateway_names().await, ["WEB"]);
}

#[tokio::test]
async fn stuck_resources_say_so_and_delay_no_other() {
    let world = World::with_consul().await;
    let _resolver = world.service("resolver", &["resolver"]).up().await;
    world.to_consul.set(Fault::Hold("GET /v1/agent/self"));
    let mut last = 0;
    for index in 0..100 {
        last = world.bus.apply(&format!("image.n1.stuck{index}"), &json!({"verify": "off"})).await;
    }
    world.bus.apply_until("image.n1.free", &image(), "ready").await;
    world.bus.reaches("image.n1.stuck99", last, "reconciling").await;
    world.to_consul.set(Fault::None);
    world.bus.reaches("image.n1.stuck99", last, "ready").await;
}

#[tokio::test]
async fn a_bad_name_is_rejected_and_one_that_is_a_wildcard_harms_nothing() {
    let world = World::new().await;
    let resolver = world.service("resolver", &["resolver"]).up().await;
    let good = world.bus.apply_until("image.n1.a", &image(), "ready").await;
    for key in ["image.n1.*".to_owned(), format!("image.n1.{}", "x".repeat(3000))] {
        world.bus.0.publish(format!("pillion.desired.{key}"), r#"{"deleted":true}"#.into()).await.unwrap();
    }
    for (key, field) in [("image.n1.a:b", "name"), ("image.Pi4.a", "scope")] {
        assert_has(&world.bus.apply_until(key, &image(), "rejected").await["message"], field);
    }
    resolver.more_passes().await;
    assert_eq!(world.bus.status("image.n1.a").await.unwrap(), good);
}

#[tokio::test]
async fn a_malformed_header_stops_no_service() {
    use tokio::io::AsyncWriteExt;
    for nats in [pillion_tests::suites::OLDEST, pillion_tests::suites::NEWEST] {
        let world = World::on(&nats).await;
        let _resolver = world.service("resolver", &["resolver"]).up().await;
        // Client libraries differ in what they let through, so this is written by hand.
        let (head, body) = ("NATS/1.0\r\nTrace Id: 7\r\n\r\n", json!({"spec": image()}).to_string());
        let sizes = format!("{} {}", head.len(), head.len() + body.len());
        let publish =
            format!("CONNECT {{\"headers\":true}}\r\nHPUB pillion.desired.image.n1.odd {sizes}\r\n{head}{body}\r\n");
        let mut socket = tokio::net::TcpStream::connect(world.nats.address()).await.unwrap();
        socket.write_all(publish.as_bytes()).await.unwrap();
        world.bus.status_where("image.n1.odd", |status| status["state"] == "ready").await;
        world.bus.apply_until("image.n1.next", &image(), "ready").await;
    }
}

#[tokio::test]
async fn a_status_write_that_timed_out_and_landed_is_put_right() {
    let world = World::with_consul().await;
    let bootstrap = world.service("bootstrap", &["bootstrap"]).up().await;
    let (secret, mut spec) = (world.path("secrets/token"), Bootstrap::spec(Form::First));
    spec["token"] = "token".into();
    pillion_sys::files::replace(&secret, b"t").unwrap();
    let generation = world.bus.apply_until(Bootstrap::KEY, &spec, "ready").await["generation"].as_u64().unwrap();

    world.to_nats.set(Fault::Hold("SecretMissing"));
    std::fs::remove_file(&secret).unwrap();
    until("the write", async || world.to_nats.strikes() > 0).await;
    pillion_sys::files::replace(&secret, b"t").unwrap();
    until("its timeout", async || bootstrap.log().contains("cannot write the status")).await;
    let heard = world.bus.listen().await;
    world.to_nats.set(Fault::None);
    until("it to land", async || heard.all().iter().any(|status| status["state"] == "stalled")).await;
    world.bus.reaches(Bootstrap::KEY, generation, "ready").await;
}

#[tokio::test]
async fn two_resources_can_swap_their_objects() {
    let (world, _ingress, _) = converged::<Ingress>().await;
    let other = "ingress.dc1.other";
    world.bus.apply_until(other, &Ingress::spec(Form::Second), "ready").await;
    let waiting = world.bus.apply_until(other, &Ingress::spec(Form::First), "Conflict").await;
    assert_eq!(world.consul.gateway_names().await, ["shop", "web"]);
    world.bus.apply_until(Ingress::KEY, &Ingress::spec(Form::Second), "ready").await;
    world.bus.reaches(other, waiting["generation"].as_u64().unwrap(), "ready").await;
    assert_eq!(world.consul.get("config/ingress-gateway/web").await["Meta"]["pillion-resource"], "other");
}

#[tokio::test]
async fn a_second_service_that_starts_while_the_first_is_cut_off_gives_way() {
    let world = World::new().await;
    let mut first = world.service("first", &["bootstrap"]).up().await;
    world.to_nats.set(Fault::Cut);
    until("the cut", async || first.log().contains("is down")).await;
    let second = world.service("second", &["bootstrap"]).with("PILLION_STATE_DIR", world.path("other").display());
    let mut second = second.with("NATS_URL", world.nats.url()).up().await;
    world.to_nats.set(Fault::None);
    until("the second to end", async || second.has_ended()).await;
    assert_has(second.log(), "already serves the node `n1`");
    first.ready().await;
    assert!(!first.has_ended());
}

#[tokio::test]
async fn a_node_has_one_service_of_a_kind() {
    let world = World::new().await;
    let _first = world.service("first", &["bootstrap"]).up().await;
    let same_directory = world.service("second", &["bootstrap"]).with("PILLION_NODE", "n2");
    assert_has(run(same_directory.command(), b"").await.exits(1).err, "is locked by another process");
    let same_node = world.service("third", &["bootstrap"]).with("PILLION_STATE_DIR", world.path("other").display());
    assert_has(run(same_node.command(), b"").await.exits(1).err, "already serves the node `n1`");
}

#[tokio::test]
async fn a_record_that_cannot_be_read_stalls_and_is_left_alone() {
    let (world, mut bootstrap, status) = converged::<Bootstrap>().await;
    bootstrap.services()[0].stop().await;
    let (record, newer) =
        (world.path("state/bootstrap/records").join(Bootstrap::KEY), b"\x82\xa6format\x63\xa5value\x80");
    std::fs::write(&record, newer).unwrap();
    bootstrap.services()[0].start();
    let stalled = world.bus.reaches(Bootstrap::KEY, status["generation"].as_u64().unwrap(), "StateUnavailable").await;
    assert_has(&stalled["message"], "format 99");
    assert_eq!(std::fs::read(record).unwrap(), newer);
    bootstrap.check(&world, Some(Form::First)).await.unwrap();
}

#[tokio::test]
async fn services_answer_discovery_with_kind_and_scope() {
    let world = World::new().await;
    let _bootstrap = world.service("bootstrap", &["bootstrap"]).up().await;
    let ping =
        async || world.bus.request("$SRV.PING", b"").await.ok().filter(|pong| pong["metadata"]["standby"].is_null());
    let mut pong = eventually("the first look", async || ping().await.ok_or("standing by")).await;
    assert!(pong["metadata"].as_object_mut().unwrap().remove("instance").unwrap().is_string());
    assert_eq!(json!([pong["name"], pong["metadata"]]), json!(["pillion-bootstrap", {"kind": "proxy", "scope": "n1"}]));
}

#[tokio::test]
async fn a_deleted_name_is_forgotten_and_can_still_be_used_again() {
    let world = World::new().await;
    let resolver = world.service("resolver", &["resolver", "--log-level", "debug"]).up().await;
    world.bus.apply_until("image.n1.a", &image(), "ready").await;
    let deleted = world.bus.delete_and_wait("image.n1.a").await;
    until("the name to be forgotten", async || resolver.log().contains("forgot names that are over")).await;
    assert_eq!(world.bus.status("image.n1.a").await, Ok(deleted));

    let heard = world.bus.listen().await;
    world.bus.apply_until("image.n1.a", &image(), "ready").await;
    world.bus.delete_and_wait("image.n1.a").await;
    assert_eq!(heard.count(|status| status["reason"].is_string()), 0, "{:?}", heard.all());
}
