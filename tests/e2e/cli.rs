use pillion_local::Process;
use pillion_tests::{World, assert_has, pillion, run, until};
use serde_json::{Value, json};

fn image(name: &str, version: &str) -> String {
    format!("---\nkind: image\nscope: pi4\nname: {name}\nspec: {{verify: 'off', versions: ['{version}']}}\n")
}

#[tokio::test]
async fn apply_get_and_delete() {
    let world = World::new().await;
    // Before any service, so `apply` has to make the stream.
    let sent = world.cli(&["apply", "-f", "-", "-o", "json"], &image("a", "1.30.1")).await.exits(0).json();
    assert_has(world.cli(&["get", "image", "pi4", "a"], "").await.exits(1).err, "no service has reported on it");
    assert_has(world.cli(&["get"], "").await.exits(0).err, "reported on 1 resource, such as image pi4 a;");
    let _resolver = world.service("resolver", &["resolver"]).up().await;
    world.bus.reaches("image.pi4.a", sent[0]["generation"].as_u64().unwrap(), "ready").await;

    let both = image("a", "1.30.1") + &image("b", "1.31.0");
    let applied = world.cli(&["apply", "-f", "-", "--wait"], &both).await.exits(0);
    assert_has(&applied.err, "[2/2] image pi4");
    assert_has(&applied.out, "docker.io/envoyproxy/envoy:v1.31.0");
    assert_eq!(world.cli(&["get", "image", "-o", "json"], "").await.exits(0).json().as_array().unwrap().len(), 2);
    assert_eq!(
        world.cli(&["get", "image", "pi4", "b", "-o", "json"], "").await.exits(0).json()["result"]["version"],
        "1.31.0"
    );
    assert_eq!(world.cli(&["get", "proxy", "-o", "json"], "").await.exits(0).json(), json!([]));
    assert_has(world.cli(&["get", "images"], "").await.exits(2).err, "did you mean `image`?");

    assert_has(world.cli(&["delete", "image", "pi4", "typo"], "").await.exits(1).err, "was not found");
    assert_has(world.cli(&["delete", "image"], "").await.exits(2).err, "--all");
    assert_has(world.cli(&["delete", "image", "pi4", "a", "--wait"], "").await.exits(0).out, "deleted");
    let rest = world.cli(&["delete", "image", "--all", "--yes", "--wait", "-o", "json"], "").await.exits(0).json();
    assert_eq!(json!([rest[0]["name"], rest[0]["state"], rest[1]]), json!(["b", "deleted", null]));
    assert_eq!(world.cli(&["delete", "-f", "-", "--wait"], &both).await.exits(0).out.matches("deleted").count(), 2);
}

#[tokio::test]
async fn a_wait_ends_early_on_stalled_with_the_cause_and_the_fix() {
    let world = World::with_consul().await;
    let _bootstrap = world.service("bootstrap", &["bootstrap"]).up().await;
    // The image is never answered, so only the stall can end the wait.
    let files =
        image("unserved", "1.30.1") + "---\n{kind: proxy, scope: n1, name: web, spec: {proxy_id: p, token: absent}}";
    let ended = world.cli(&["apply", "-f", "-", "--timeout", "1h"], &files).await.exits(1);
    assert_has(&ended.out, "SecretMissing: the secret `absent` cannot be read");
    assert_has(&ended.err, "hint: Create the file");
    assert_has(&ended.err, "error: proxy n1 web is stalled");
}

#[tokio::test]
async fn a_wait_ends_early_on_rejected() {
    use pillion_tests::subjects::Csi;
    let (world, _csi, _) = pillion_tests::suites::converged::<Csi>().await;
    let moved = "{kind: claim, scope: n1, name: dir.app, spec: {volume: other}}";
    let ended = world.cli(&["apply", "-f", "-", "--timeout", "1h"], moved).await.exits(1);
    assert_has(&ended.out, "`volume` cannot change");
    assert_has(&ended.err, "error: claim n1 dir.app was rejected");
}

#[tokio::test]
async fn a_wait_says_when_no_service_serves_the_scope() {
    let world = World::new().await;
    let _other_node = world.service("bootstrap", &["bootstrap"]).up().await;
    let ended = world
        .cli(&["apply", "-f", "-", "--wait"], "{kind: proxy, scope: nl, name: web, spec: {proxy_id: p}}")
        .await
        .exits(1);
    assert_has(
        &ended.err,
        "error: no service serves proxy in the scope `nl`; check the scope, or run `pillion serve bootstrap --node nl`",
    );
}

#[tokio::test]
async fn a_wait_times_out_showing_the_fault() {
    let world = World::new().await;
    let _resolver = world.service("resolver", &["resolver"]).up().await;
    let ended = world
        .cli(&["apply", "-f", "-", "--timeout", "3s"], "{kind: image, scope: n, name: a, spec: {verify: 'off'}}")
        .await
        .exits(1);
    assert_has(&ended.err, "after 3s, still waiting for 1 resource");
    assert_has(&ended.out, "ConsulUnreachable");
}

#[tokio::test]
async fn watch_gives_the_present_then_each_change_once_through_a_restart_of_nats() {
    let mut world = World::new().await;
    let _resolver = world.service("resolver", &["resolver"]).up().await;
    world.cli(&["apply", "-f", "-", "--wait"], &image("a", "1.30.1")).await.exits(0);
    let mut command = pillion();
    command.args(["watch", "image", "-o", "json", "--nats", &world.nats.url()]);
    let watch = Process::start("watch", command, world.directory()).unwrap();
    let versions = || {
        let statuses: Vec<Value> = watch.log().lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
        statuses
            .iter()
            .filter(|status| status["state"] == "ready")
            .map(|status| status["result"]["version"].clone())
            .collect::<Vec<_>>()
    };
    until("the present", async || versions() == ["1.30.1"]).await;
    world.restart_nats().await;
    world.cli(&["apply", "-f", "-"], &image("b", "1.31.0")).await.exits(0);
    until("the change", async || versions() == ["1.30.1", "1.31.0"]).await;
}

#[tokio::test]
async fn nothing_is_sent_unless_every_file_is_valid() {
    let world = World::new().await;
    world.cli(&["setup"], "").await.exits(0);
    world.cli(&["apply", "-f", "-"], &(image("a", "1.30.1") + &image("b", "soon"))).await.exits(2);
    assert_eq!(world.bus.stream("PILLION_DESIRED").await["state"]["messages"], 0);
}

#[tokio::test]
async fn with_nats_down_the_error_names_the_address_and_the_flag() {
    let mut world = World::new().await;
    world.nats.process = None;
    let ended = world.cli(&["get"], "").await.exits(1);
    assert_has(&ended.err, &format!("cannot connect to NATS at {}", world.nats.address()));
    assert_has(&ended.err, "--nats");
}

#[tokio::test]
async fn explain_knows_reasons_and_kinds() {
    let explain = async |topic: &str| {
        let mut command = pillion();
        command.args(["explain", topic]);
        run(command, b"").await
    };
    assert_has(explain("CertificateExpired").await.exits(0).out, "consul reload");
    assert_has(explain("volume").await.exits(0).out, "`single-node-writer`");
    assert_has(explain("TokenDenyed").await.exits(2).err, "did you mean `TokenDenied`?");
}
