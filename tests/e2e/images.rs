//! The resolver, against a real registry.

use pillion_local::provision::CONSUL_OLD;
use pillion_tests::images::Image;
use pillion_tests::{FakeHttp, Fault, Registry, World, assert_has, skip_unless, until};
use serde_json::{Value, json};

const KEY: &str = "image.pi4.envoy";
const ENVOY: &str = "envoyproxy/envoy";

fn on(platform: &str) -> Value {
    json!({"platform": platform, "versions": ["1.23.0", "1.22.2"]})
}

/// Envoy 1.23.0 as it shipped, and the release before it.
async fn with_the_broken_release() -> (World, Registry, [String; 2]) {
    let world = World::new().await;
    let registry = Registry::start(&world).await;
    let names = [registry.release(ENVOY, "1.23.0", "amd64").await, registry.release(ENVOY, "1.22.2", "arm64").await];
    (world, registry, names)
}

#[tokio::test]
async fn a_mislabelled_image_gives_way_to_a_newer_patch_or_else_the_next_version() {
    let (world, registry, [broken, older]) = with_the_broken_release().await;
    // A fake, since no Consul that lists these versions can be had.
    let agent = json!({"Config": {"Version": "1.13.1", "Datacenter": "dc1"}, "DebugConfig": {"GRPCPort": 8502},
        "xDS": {"SupportedProxies": {"envoy": ["1.23.0", "1.22.2"]}}});
    let consul = FakeHttp::start(move |_, _| (200, String::new(), agent.to_string())).await;
    let node = |name: &str, platform: &str| {
        world
            .service(name, &["node", "--node", name, "--platform", platform])
            .with("CONSUL_HTTP_ADDR", &consul.address)
            .with("PILLION_STATE_DIR", world.path(name).display())
    };
    let _all =
        futures::join!(registry.resolver(&world).up(), node("pi4", "linux/arm64").up(), node("pc", "linux/amd64").up());

    let on_pc = world.bus.apply_until("image.pc.envoy", &json!({}), "ready").await["result"].take();
    assert_eq!(
        on_pc,
        json!({"image": broken, "version": "1.23.0", "consul_version": "1.13.1", "source": "default", "verified": true, "skipped": []})
    );
    let on_pi = world.bus.apply_until(KEY, &json!({}), "ready").await["result"].take();
    assert_eq!(json!([on_pi["image"], on_pi["version"], on_pi["verified"]]), json!([older, "1.22.2", true]));
    let why = "/usr/local/bin/envoy is built for amd64 (x86-64), not arm64 (aarch64)";
    assert_eq!(
        on_pi["skipped"],
        json!([{"image": broken.split('@').next(), "reason": "WrongArchitecture", "message": why}])
    );

    registry.release(ENVOY, "1.24.0", "arm64").await;
    let later = registry.release(ENVOY, "1.23.12", "arm64").await;
    world.bus.status_where(KEY, |status| status["result"]["image"] == later).await;
    let nearest = registry.release(ENVOY, "1.23.1", "arm64").await;
    world.bus.status_where(KEY, |status| status["result"]["image"] == nearest).await;
    assert_eq!(world.bus.status("image.pc.envoy").await.unwrap()["result"], on_pc);
}

#[tokio::test]
async fn a_patch_is_found_through_a_cache_that_lists_only_what_it_holds() {
    let (world, origin, [broken, _]) = with_the_broken_release().await;
    let patch = origin.release(ENVOY, "1.23.1", "arm64").await;
    // This cache lists its own tags when it cannot get the origin's list. Other caches always do.
    origin.proxy.set(Fault::LoseReplyTo("/tags/list"));
    let cache = origin.cache(&world).await;
    let _resolver = cache.resolver(&world).up().await;
    world.bus.apply_until("image.pc.envoy", &on("linux/amd64"), "ready").await;
    assert_eq!(cache.tags(ENVOY).await, json!(["v1.23.0"]));

    let result = world.bus.apply_until(KEY, &on("linux/arm64"), "ready").await["result"].take();
    let [patch, broken] = [patch, broken].map(|name| name.replace(origin.host(), cache.host()));
    assert_eq!(json!([result["image"], result["verified"]]), json!([patch, true]));
    let skipped = Vec::from_iter(result["skipped"].as_array().unwrap().iter().map(|skipped| &skipped["image"]));
    assert_eq!(skipped, [broken.split('@').next().unwrap()]);
}

#[tokio::test]
async fn with_no_image_for_the_node_it_stalls_listing_what_was_tried() {
    let world = World::new().await;
    let registry = Registry::start(&world).await;
    for version in ["1.23.0", "1.22.2"] {
        registry.push(&format!("{ENVOY}:v{version}"), &[Image::standard("linux/amd64", "amd64", version)]).await;
    }
    let _resolver = registry.resolver(&world).up().await;
    let status = world.bus.apply_until(KEY, &on("linux/arm64"), "stalled").await;
    assert_eq!(status["reason"], "WrongArchitecture");
    assert_has(&status["message"], "none of v1.23.0, v1.22.2 will do");
    assert_has(&status["message"], "it is built for linux/amd64, not linux/arm64");
}

#[tokio::test]
async fn an_image_that_names_its_version_is_never_swapped() {
    let (world, registry, _) = with_the_broken_release().await;
    registry.release(ENVOY, "1.23.1", "arm64").await;
    let old = registry.release(ENVOY, "1.11.2", "arm64").await;
    let _resolver = registry.resolver(&world).up().await;
    let pinned = |tag: &str| json!({"platform": "linux/arm64", "versions": ["1.16.2", "1.15.3"], "image": format!("{ENVOY}:{tag}")});

    assert_eq!(world.bus.apply_until(KEY, &pinned("v1.23.0"), "stalled").await["reason"], "WrongArchitecture");
    let missing = world.bus.apply_until(KEY, &pinned("1.23.1"), "stalled").await;
    assert_eq!(missing["reason"], "ImageNotFound");
    assert_has(&missing["hint"], "`v1.23.1`");

    let honoured = world.bus.apply_until(KEY, &pinned("v1.11.2"), "ready").await;
    assert_eq!([&honoured["result"]["image"], &honoured["result"]["source"]], [&old, "spec"]);
    assert_has(&honoured["warnings"][0]["message"], "Consul supports 1.16.2, 1.15.3");
    let misspelt = json!({"image": "envoy:v${NOMAD_envoy_verison}"});
    assert_has(&world.bus.apply_until(KEY, &misspelt, "rejected").await["message"], "${NOMAD_envoy_verison}");
}

#[tokio::test]
async fn node_meta_serves_its_role_alone_and_no_other_registry_is_contacted() {
    let world = World::with_consul().await;
    let (hub, own) = (Registry::start(&world).await, Registry::start(&world).await);
    let newest = world.consul.get("agent/self").await["xDS"]["SupportedProxies"]["envoy"][0].take();
    let newest = newest.as_str().unwrap();
    let (default, private) = (hub.release(ENVOY, newest, "arm64").await, own.release("envoy", newest, "arm64").await);
    let resolver = hub
        .resolver(&world)
        .with("PILLION_PLAIN_HTTP", format!("{},{}", hub.host(), own.host()))
        .with("PILLION_RESYNC", "24h");
    let meta = format!("connect.sidecar_image={}/envoy:v${{NOMAD_envoy_version}}", own.host());
    let _both = futures::join!(
        resolver.up(),
        world.service("node", &["node", "--platform", "linux/arm64", "--meta", &meta]).up()
    );

    let sidecar = world.bus.apply_until("image.n1.sidecar", &json!({}), "ready").await["result"].take();
    assert_eq!([&sidecar["image"], &sidecar["source"]], [&private, "node-meta"]);
    assert_eq!(hub.proxy.count("/v2/"), 0);
    let gateway =
        world.bus.apply_until("image.n1.gateway", &json!({"role": "gateway"}), "ready").await["result"].take();
    assert_eq!([&gateway["image"], &gateway["source"]], [&default, "default"]);
    let spec = json!({"image": "envoyproxy/envoy:v${NOMAD_envoy_version}"});
    assert_eq!(world.bus.apply_until("image.n1.own", &spec, "ready").await["result"]["image"], default);

    // There is no resync here: the node's change alone moves the answer.
    world.bus.apply("node.n1.agent", &json!({"meta": {"connect.sidecar_image": "Not An Image"}})).await;
    let stalled = world.bus.status_where("image.n1.sidecar", |status| status["state"] == "stalled").await;
    assert_has(&stalled["message"], "the meta `connect.sidecar_image` of the node `n1`");
}

#[tokio::test]
async fn an_old_consul_gets_the_exact_legacy_image_which_is_checked_like_any_other() {
    let old = CONSUL_OLD.find();
    if skip_unless(old.is_ok(), "Consul 1.7.3, which takes micromamba, or PILLION_CONSUL_OLD") {
        return;
    }
    let mut world = World::new().await;
    world.agent.program = old.unwrap();
    world.agent.start().await.unwrap();
    let registry = Registry::start(&world).await;
    // The same tag, but not the same image.
    registry.release(ENVOY, "1.11.2", "arm64").await;
    let _resolver = registry.resolver(&world).up().await;
    let legacy = format!(
        "{}/{ENVOY}:v1.11.2@sha256:a7769160c9c1a55bb8d07a3b71ce5d64f72b1f665f10d81aa1581bc3cf850d09",
        registry.host()
    );
    assert_has(
        &world.bus.apply_until(KEY, &json!({"platform": "linux/amd64"}), "ImageNotFound").await["message"],
        &legacy,
    );
    let unchecked = world.bus.apply_until(KEY, &json!({"verify": "off"}), "ready").await["result"].take();
    assert_eq!(
        [&unchecked["image"], &unchecked["source"], &unchecked["consul_version"]],
        [&legacy, "legacy-fallback", "1.7.3"]
    );
}

#[tokio::test]
async fn in_an_outage_prefer_answers_unverified_and_require_waits_and_both_heal() {
    let (world, registry, [broken, older]) = with_the_broken_release().await;
    // With no resync, only their own retries can heal them.
    let _resolver = registry.resolver(&world).with("PILLION_RESYNC", "24h").up().await;
    registry.proxy.set(Fault::Cut);
    let preferred = world.bus.apply_until(KEY, &on("linux/arm64"), "ready").await;
    let result = &preferred["result"];
    assert_eq!(
        json!([result["image"], result["verified"], result["skipped"]]),
        json!([broken.split('@').next(), false, []])
    );
    assert_eq!(preferred["warnings"][0]["reason"], "RegistryUnreachable");
    let mut spec = on("linux/arm64");
    spec["verify"] = "require".into();
    let required = world.bus.apply_until("image.pi4.strict", &spec, "RegistryUnreachable").await;
    assert_eq!([&required["state"], &required["result"]], [&json!("reconciling"), &json!({})]);

    registry.proxy.set(Fault::None);
    for key in [KEY, "image.pi4.strict"] {
        world
            .bus
            .status_where(key, |status| status["result"]["image"] == older && status["warnings"] == json!([]))
            .await;
    }
}

#[tokio::test]
async fn an_outage_never_changes_a_verified_answer_and_a_restart_downloads_nothing() {
    let (mut world, registry, [_, older]) = with_the_broken_release().await;
    let mut resolver = registry.resolver(&world).up().await;
    let verified = world.bus.apply_until(KEY, &on("linux/arm64"), "ready").await;
    assert_eq!(verified["result"]["image"], older);
    let fetched = || (registry.proxy.count("/blobs/"), registry.proxy.count(&format!("GET /v2/{ENVOY}/manifests/")));
    let before = fetched();

    // What the next process knows has been through a loss of NATS too.
    world.empty_nats().await;
    world.bus.status_where(KEY, |status| *status == verified).await;
    resolver.ready().await;
    registry.proxy.set(Fault::Cut);
    resolver.stop().await;
    resolver.start();
    let mut newer_consul = on("linux/arm64");
    newer_consul["versions"] = json!(["1.24.0", "1.23.0", "1.22.2"]);
    for spec in [newer_consul, on("linux/arm64")] {
        let kept = world.bus.apply_until(KEY, &spec, "ready").await;
        assert_eq!(kept["result"], verified["result"]);
        assert_has(&kept["warnings"][0]["message"], "keeping the verified image");
    }
    // A newcomer is spared the image that is known to be broken, and so is one that names it.
    let newcomer = world.bus.apply_until("image.pi5.envoy", &on("linux/arm64"), "ready").await;
    assert_eq!(
        [&newcomer["result"], &newcomer["warnings"][0]["reason"]],
        [&verified["result"], &json!("RegistryUnreachable")]
    );
    let named = json!({"platform": "linux/arm64", "versions": ["1.23.0"], "image": "envoyproxy/envoy:v1.23.0"});
    world.bus.apply_until("image.pi5.envoy", &named, "WrongArchitecture").await;
    // But what was verified for one platform says nothing of another.
    assert_eq!(world.bus.apply_until(KEY, &on("linux/amd64"), "ready").await["result"]["verified"], false);
    world.bus.apply_until(KEY, &on("linux/arm64"), "ready").await;

    registry.proxy.set(Fault::None);
    world.bus.status_where(KEY, |status| status["result"] == verified["result"]).await;
    let heads = registry.proxy.count("HEAD /v2/");
    until("more rechecks", async || registry.proxy.count("HEAD /v2/") > heads + 4).await;
    assert_eq!(fetched(), before);
}

#[tokio::test]
async fn many_nodes_share_each_download_and_a_moved_tag_is_noticed() {
    let (world, registry, _) = with_the_broken_release().await;
    let _resolver = registry.resolver(&world).up().await;
    let ask = async |index: usize| {
        world
            .bus
            .apply_until(&format!("image.n{index}.e"), &on(["linux/amd64", "linux/arm64"][index % 2]), "ready")
            .await
    };
    futures::future::join_all((0..20).map(ask)).await;
    let downloads = |image: Image| image.layers.iter().map(|layer| registry.downloads(layer)).collect::<Vec<_>>();
    // No base is needed, and the images share their other layers.
    assert_eq!(downloads(Image::standard("linux/amd64", "amd64", "1.23.0")), [0, 1, 1]);
    assert_eq!(downloads(Image::standard("linux/arm64", "arm64", "1.22.2")), [0, 1, 1]);

    let mended = registry.release(ENVOY, "1.23.0", "arm64").await;
    for key in ["image.n0.e", "image.n1.e"] {
        world.bus.status_where(key, |status| status["result"]["image"] == mended).await;
    }
    assert_eq!(downloads(Image::standard("linux/amd64", "amd64", "1.23.0")), [0, 1, 1]);
}

async fn is_left_alone(status: u16, headers: &'static str, words: &str) {
    let world = World::new().await;
    let limited = FakeHttp::start(move |_, _| (status, headers.into(), String::new())).await;
    let resolver = world.service("resolver", &["resolver", "--plain-http", &limited.address]).up().await;
    for tag in ["a", "b"] {
        let spec =
            json!({"platform": "linux/amd64", "versions": ["1.0.0"], "image": format!("{}/e:{tag}", limited.address)});
        assert_has(&world.bus.apply_until(KEY, &spec, "ready").await["warnings"][0]["message"], words);
    }
    resolver.more_passes().await;
    assert_eq!(limited.requests().len(), 1);
}

#[tokio::test]
async fn a_registry_that_says_when_to_come_back_is_left_alone_until_then() {
    is_left_alone(429, "retry-after: 3000", "is limiting requests").await;
}

#[tokio::test]
async fn the_time_to_come_back_may_be_a_date_and_may_come_with_a_503() {
    let dated = "date: Sun, 06 Nov 1994 08:00:00 GMT\nretry-after: Sun, 06 Nov 1994 08:50:00 GMT";
    is_left_alone(429, dated, "is limiting requests").await;
    is_left_alone(503, dated, "answered 503").await;
}

#[tokio::test]
async fn retries_do_not_use_up_the_quota_of_manifests() {
    let (world, registry, [_, older]) = with_the_broken_release().await;
    let _resolver = registry.resolver(&world).up().await;
    registry.proxy.set(Fault::LoseReplyTo("/blobs/"));
    let generation = world.bus.apply(KEY, &on("linux/arm64")).await;
    until("some retries", async || registry.proxy.count("HEAD /v2/") >= 3).await;
    assert_eq!(registry.proxy.count(&format!("GET /v2/{ENVOY}/manifests/")), 2);
    registry.proxy.set(Fault::None);
    world
        .bus
        .status_where(KEY, |status| status["generation"] == generation && status["result"]["image"] == older)
        .await;
}

#[tokio::test]
async fn image_check_shows_what_each_platform_would_get() {
    let (mut world, registry, [broken, older]) = with_the_broken_release().await;
    world.nats.process = None;
    let mirror = format!("docker.io={}", registry.host());
    let check = async |what: &[&str]| {
        world.cli(&[&["image", "check", "--mirror", &mirror, "--plain-http", registry.host()], what].concat(), "").await
    };
    let both = check(&["1.23.0,1.22.2", "-o", "json"]).await.exits(0).json();
    assert_eq!(
        json!([both[0]["platform"], both[0]["result"]["image"], both[1]["result"]["image"]]),
        json!(["linux/amd64", broken, older])
    );
    assert_has(
        check(&["envoyproxy/envoy:v1.23.0", "--platform", "linux/arm64"]).await.exits(1).out,
        "/usr/local/bin/envoy is built for amd64",
    );
    assert_has(check(&["envoyproxy/envoy:v1.23.0", "--platform", "linux/amd64"]).await.exits(0).out, &broken);
    assert_has(check(&["e:v${NOMAD_envoy_version}"]).await.exits(2).err, "--image");
    assert_has(check(&["1.23.0", "--platform", "linux/aarch64"]).await.exits(2).err, "linux/arm64");
}
