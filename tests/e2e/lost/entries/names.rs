//! Names that Consul, or the first release, could not manage.

use super::*;

#[tokio::test]
async fn a_character_that_cannot_be_seen_is_refused_and_spelt_out() {
    let (world, _writer) = start().await;
    for (name, shown) in [("a\u{a0}b", r"a\u{a0}b"), ("a\u{200b}", r"a\u{200b}"), ("\u{e000}", r"\u{e000}")] {
        for spec in [named(name, on_port(80)), managing("http", &[name])] {
            assert_has(world.bus.apply_until(EDGE, &spec, "rejected").await["message"].as_str().unwrap(), shown);
        }
    }
    let status = world.bus.apply_until(EDGE, &managing("http", &["Namespace=x"]), "rejected").await;
    assert_has(&status["message"], "rename it");
}

#[tokio::test]
async fn any_other_is_managed_to_the_end() {
    let (world, _writer) = start().await;
    for name in ["İzmir", "ΟΔΟΣ", "\u{212a}elvin", " a%2Fb?c#d\\e+ ", "店/✅"] {
        let spec = named(name, managing("http", &[name]));
        world.bus.apply_until(EDGE, &spec, "ready").await;
        world.bus.apply_until(EDGE, &named("plain", on_port(80)), "ready").await;
        assert_eq!(world.consul.gateway_names().await, ["plain"]);
        world.bus.apply_until(EDGE, &spec, "ready").await;
        world.bus.delete_and_wait(EDGE).await;
        assert_consul_is_empty(&world).await;
    }
}

#[tokio::test]
async fn one_that_is_newer_than_consuls_unicode_can_be_corrected_or_deleted() {
    let (world, _writer) = start().await;
    // From Unicode 17.
    let name = "a\u{1faea}";
    for spec in [named(name, on_port(80)), managing("http", &[name])] {
        assert_has(&world.bus.apply_until(EDGE, &spec, "ConsulRefused").await["hint"], "Change the name");
        world.bus.apply_until(EDGE, &on_port(80), "ready").await;
        world.bus.apply_until(EDGE, &spec, "ConsulRefused").await;
        world.bus.delete_and_wait(EDGE).await;
        assert_consul_is_empty(&world).await;
    }
}

#[tokio::test]
async fn those_that_wedged_the_first_release_can_be_corrected_and_deleted() {
    let (world, mut writer) = start().await;
    writer.stop().await;
    as_the_first_release(&world, "edge", &named("a\u{a0}b", on_port(80)), &["a\u{a0}b"], None).await;
    let spec = managing("http", &["a\u{200b}"]);
    as_the_first_release(&world, "other", &spec, &["other", "other//a\u{200b}"], None).await;
    let defaults =
        json!({"Kind": "service-defaults", "Name": "İzmir", "Protocol": "http", "Meta": {"pillion-owner": "pillion"}});
    world.consul.put("config", &defaults).await;
    let (spec, held) = (named("İzmir", managing("http", &["İzmir"])), ["i\u{307}zmir", "city//i\u{307}zmir"]);
    as_the_first_release(&world, "city", &spec, &held, stored("İzmir", "http", "İzmir")).await;
    as_the_first_release(&world, "road", &named("ΟΔΟΣ", on_port(80)), &["οδος"], stored("ΟΔΟΣ", "tcp", "db")).await;

    let sent = [
        (EDGE, world.bus.apply(EDGE, &on_port(80)).await, "ready"),
        (OTHER, world.bus.delete(OTHER).await, "deleted"),
        ("ingress.dc1.city", world.bus.delete("ingress.dc1.city").await, "deleted"),
        ("ingress.dc1.road", world.bus.apply("ingress.dc1.road", &on_port(80)).await, "ready"),
    ];
    writer.start();
    for (key, generation, state) in sent {
        world.bus.reaches(key, generation, state).await;
    }
    assert_eq!(world.consul.gateway_names().await, ["edge", "road"]);
    assert_eq!(world.consul.get("config/service-defaults").await, json!([]));
}

#[tokio::test]
async fn a_stored_spec_that_is_now_refused_stalls_leaves_its_entry_and_can_be_deleted() {
    let (world, mut writer) = start().await;
    writer.stop().await;
    let spec = json!({"entry": {"listeners": [{"port": 80, "services": [{"name": "a\u{a0}b"}]}]}});
    let generation = as_the_first_release(&world, "edge", &spec, &["edge"], stored("edge", "tcp", "a\u{a0}b")).await;
    writer.start();
    assert_has(&world.bus.reaches(EDGE, generation, "SpecOutdated").await["message"], "cannot be seen");
    writer.more_passes().await;
    assert_eq!((writes(&world), port(&world.consul, "edge").await), (0, json!(80)));
    world.bus.delete_and_wait(EDGE).await;
    assert_consul_is_empty(&world).await;
}
