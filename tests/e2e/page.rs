//! The fleet at a glance: `pillion status`, and the monitor's page in real Chromium.

use futures::StreamExt;
use pillion_local::Port;
use pillion_tests::{Browser, FakeNodes, Service, World, assert_has, until};
use serde_json::{Value, json};

const MARKUP: &str = r#"<img src=x onerror="window.hacked=1"><b>bold</b>"#;

fn image() -> Value {
    json!({"platform": "linux/arm64", "versions": ["1.30.0"], "verify": "off"})
}

async fn quiet(world: &World, name: &str) -> Service {
    world.service(name, &[name]).with("PILLION_RESYNC", "10m").up().await
}

/// Gives the monitor, which has only the permissions of its role if the world has users, and its page's address.
async fn monitor(world: &World) -> (Service, String, Port) {
    let port = Port::reserve().unwrap();
    let service =
        world.service("monitor", &["monitor"]).with("PILLION_UI", port.address()).with("PILLION_RESYNC", "10m");
    (service.up().await, format!("http://{}", port.address()), port)
}

async fn apply_on_each_node(world: &World, nodes: usize, name: &str, spec: &Value) {
    let send = async |index| world.bus.apply(&format!("image.{}.{name}", FakeNodes::name(index)), spec).await;
    futures::stream::iter(0..nodes).map(send).buffered(64).count().await;
}

async fn until_statuses(world: &World, count: usize) {
    until("every status", async || world.bus.stream("KV_pillion_status").await["state"]["messages"] == count).await;
}

#[tokio::test]
async fn status_has_one_line_for_two_hundred_nodes_with_one_cause() {
    let world = World::new().await;
    let (nodes, _resolver) = (FakeNodes::start(&world, 200, |_| json!({})).await, quiet(&world, "resolver").await);
    apply_on_each_node(&world, 200, "envoy", &image()).await;
    until("all to be ready", async || {
        world.cli(&["status", "-o", "json"], "").await.exits(0).json()["kinds"]["image"]["ready"] == 200
    })
    .await;
    assert_has(world.cli(&["status"], "").await.exits(0).out, "Nothing needs anyone");

    apply_on_each_node(&world, 200, "other", &json!({"platfrom": "linux/arm64"})).await;
    until_statuses(&world, 600).await;
    (0..7).for_each(|index| nodes.kill(index));
    let shown = world.cli(&["status"], "").await.exits(1).out;
    assert_has(
        &shown,
        "\n  200 image: InvalidMessage: spec.platfrom: unknown field `platfrom`; did you mean `platform`?\n",
    );
    assert_has(&shown, "n0000 other, n0001 other, n0002 other and 197 more");
    assert_has(&shown, "\n  7 node: ServiceStopped: ");
    assert!(shown.lines().count() < 12 && !shown.contains("other words"), "{shown}");
}

#[tokio::test]
async fn a_failure_appears_with_no_reload_and_markup_stays_text() {
    if Browser::is_lacking() {
        return;
    }
    let mut world = World::new().await;
    world.restrict().await;
    let _nodes = FakeNodes::start(&world, 3, |_| json!({"good": "linux/arm64", "note": MARKUP})).await;
    let _services = [quiet(&world, "resolver").await, quiet(&world, "rollout").await];
    world.bus.apply_until("rollout.shop.envoy", &crate::rollouts::spec(0, "good"), "ready").await;
    let ((mut monitor, url, _port), mut browser) = (monitor(&world).await, Browser::start(&world).await);
    browser.open(&url).await;
    browser.until_shown("Nothing needs anyone").await;
    browser.evaluate("window.loadedOnce = true").await;

    let file = json!({"kind": "image", "scope": "n0001", "name": "web", "spec": image(), "labels": {"note": MARKUP}});
    world.cli(&["apply", "-f", "-", "--wait", "--author", MARKUP], &file.to_string()).await.exits(0);
    world.bus.apply("image.n0001.web", &json!({MARKUP: 1})).await;
    world.bus.apply("image.n0001.<b>\"x", &image()).await;
    world.bus.apply("rollout.shop.envoy", &crate::rollouts::spec(1, "note")).await;
    browser.until_shown("RolloutReverted: reverted, since the node `n0000` failed").await;
    assert_eq!(browser.evaluate("window.loadedOnce").await, true);

    let assert_harmless = async |browser: &mut Browser| {
        let harm = browser.evaluate("[window.hacked, document.querySelectorAll('img, b').length]").await;
        assert_eq!(harm, json!([null, 0]));
    };
    assert_harmless(&mut browser).await;
    browser.click("Nodes").await;
    browser.until_shown(&format!("note={MARKUP}")).await;
    assert_harmless(&mut browser).await;
    browser.click("Resources").await;
    browser.until_shown("image n0001 <b>\"x").await;
    assert_harmless(&mut browser).await;
    browser.click("image n0001 web").await;
    // It is in the cause, the label, and two rows of the history.
    let text = browser.until_shown("History").await;
    assert!(text.matches(MARKUP).count() >= 4 && text.contains("Correct the message"), "{text}");
    assert_harmless(&mut browser).await;
    let elsewhere = "performance.getEntriesByType('resource').filter(one => !one.name.startsWith(location.origin))";
    assert_eq!(browser.evaluate(elsewhere).await, json!([]));
    assert_eq!(world.violations(), [""; 0]);

    world.nats.process = None;
    browser.until_shown("This page may be out of date").await;
    monitor.kill();
    browser.until_shown("The monitor does not answer").await;
}

#[tokio::test]
async fn the_page_stays_small_and_live_with_ten_thousand_resources() {
    if Browser::is_lacking() {
        return;
    }
    let world = World::new().await;
    let (_nodes, _resolver) = (FakeNodes::start(&world, 200, |_| json!({})).await, quiet(&world, "resolver").await);
    for index in 0..50 {
        apply_on_each_node(&world, 200, &format!("envoy-{index}"), &image()).await;
    }
    until_statuses(&world, 10_200).await;
    let ((_monitor, url, _port), mut browser) = (monitor(&world).await, Browser::start(&world).await);
    browser.open(&format!("{url}/resources")).await;
    browser.until_shown("1 to 100 of 10200").await;
    assert!(browser.evaluate("document.querySelectorAll('*').length").await.as_u64() < Some(1000));

    browser.evaluate("document.querySelector('input').value = 'kind=image envoy-7'").await;
    world.bus.apply("image.n0199.envoy-7", &json!({"platfrom": 1})).await;
    browser.until_shown("did you mean `platform`").await;
    browser.click("Search").await;
    browser.until_shown("1 to 100 of 200").await;
    browser.click("Next").await;
    browser.until_shown("101 to 200 of 200").await;
}

#[tokio::test]
async fn the_page_is_off_by_default_only_reads_and_refuses_a_strange_host_name() {
    let world = World::new().await;
    world.cli(&["setup"], "").await.exits(0);
    assert_eq!(quiet(&world, "monitor").await.get("/").await.unwrap().0, 404);
    let (_monitor, url, _port) = monitor(&world).await;
    assert_eq!(pillion_tests::http(reqwest::Method::POST, &url, "", String::new()).await.unwrap().0, 405);
    let port = url.rsplit(':').next().unwrap().parse().unwrap();
    assert_has(pillion_tests::request(port, Some("localhost:1")).await.unwrap(), "<main>");
    assert_has(format!("{:?}", pillion_tests::request(port, Some("evil.test")).await), "--ui-host");
}

#[tokio::test]
#[ignore = "it writes docs/page.png: just picture"]
async fn picture() {
    let world = World::new().await;
    let platform = |index| if index == 30 { "arm64" } else { "linux/arm64" };
    let nodes = FakeNodes::start(&world, 50, |index| json!({"good": "linux/arm64", "platform": platform(index)})).await;
    let _services = [quiet(&world, "resolver").await, quiet(&world, "rollout").await];
    world.bus.apply_until("rollout.shop.envoy", &crate::rollouts::spec(0, "good"), "ready").await;
    let mut halting = crate::rollouts::spec(1, "platform");
    halting["on_failure"] = "halt".into();
    world.bus.apply_until("rollout.shop.envoy", &halting, "RolloutHalted").await;
    (47..50).for_each(|index| nodes.kill(index));
    let ((_monitor, url, _port), mut browser) = (monitor(&world).await, Browser::start(&world).await);
    browser.open(&url).await;
    browser.until_shown("ServiceStopped").await;
    browser.save_picture(&crate::repository("docs/page.png"), [1100, 740]).await;
}
