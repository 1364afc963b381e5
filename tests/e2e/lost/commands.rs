//! Commands that cannot destroy by a slip, and that report nothing false.

use std::os::unix::fs::symlink;

use pillion_local::Process;
use pillion_tests::fake_csi::Twist;
use pillion_tests::{Service, Storage, World, assert_has, pillion, run, until};
use serde_json::{Value, json};

use crate::gitops::{cli, column};

const PRUNE: &str = "--prune -l repo=shop";

pub(super) fn spec(version: usize) -> Value {
    json!({"verify": "off", "versions": [format!("1.30.{version}")]})
}

pub(super) fn image(name: &str, version: usize) -> String {
    format!("---\n{{kind: image, scope: n1, name: {name}, labels: {{repo: shop}}, spec: {}}}\n", spec(version))
}

fn images(count: usize) -> String {
    (0..count).map(|index| image(&format!("i{index}"), 0)).collect()
}

async fn last_sequence(world: &World) -> Value {
    world.bus.stream("PILLION_DESIRED").await["state"]["last_seq"].take()
}

async fn serving(files: &str) -> (World, Service) {
    let world = World::new().await;
    let resolver = world.service("resolver", &["resolver"]).up().await;
    cli(&world, "apply -f - --wait", files).await.exits(0);
    (world, resolver)
}

#[tokio::test]
async fn a_tree_with_a_hole_prunes_nothing_unless_the_hole_is_excluded() {
    let (world, _resolver) = serving(&images(2)).await;
    std::fs::create_dir_all(world.path("repo/docs")).unwrap();
    world.write("repo/kept.yaml", images(1));
    world.write("repo/docs/README.md", "No resource was ever here.");
    let (before, apply) = (last_sequence(&world).await, format!("apply -f repo {PRUNE}"));
    type Make = fn(&std::path::Path) -> std::io::Result<()>;
    let holes: [(&str, Make); 5] = [
        ("zero.yaml", |path| std::fs::write(path, "")),
        ("comments.yml", |path| std::fs::write(path, "# gone\n---\n")),
        ("list.json", |path| std::fs::write(path, "[]")),
        ("module", |path| std::fs::create_dir(path)),
        ("linked", |path| symlink("nowhere", path)),
    ];
    for (name, make) in holes {
        make(&world.path(&format!("repo/docs/{name}"))).unwrap();
        assert_has(cli(&world, &apply, "").await.exits(2).err, &format!("repo/docs/{name} "));
    }
    cli(&world, "apply -f repo", "").await.exits(0);
    let most = format!("{apply} --exclude *.y*ml --exclude docs/l?st.json --exclude **/module/");
    let said = cli(&world, &most, "").await.exits(2).err;
    assert!(said.contains("linked") && !said.contains("problems"), "{said}");
    assert_eq!(last_sequence(&world).await, before);

    let pruned = cli(&world, &format!("{apply} --exclude docs --wait -o json"), "").await.exits(0);
    assert_eq!(column(&pruned, "state"), json!(["ready", "deleted"]));
    cli(&world, &format!("{apply} --exclude ./docs"), "").await.exits(0);
}

#[tokio::test]
async fn a_large_prune_needs_max_prune() {
    let (world, _resolver) = serving(&images(15)).await;
    let (before, apply) = (last_sequence(&world).await, format!("apply -f - {PRUNE} --wait"));
    assert_has(cli(&world, &apply, &images(9)).await.exits(1).err, "prune 6 of 15");
    assert_has(cli(&world, &format!("{apply} --max-prune 5"), &images(9)).await.exits(1).err, "--max-prune 6");
    let shown = cli(&world, &format!("diff -f - {PRUNE}"), &images(9)).await.exits(1);
    assert_eq!(shown.out.matches(": delete").count(), 6);
    assert_has(shown.err, "--max-prune 6");
    assert_eq!(last_sequence(&world).await, before);

    cli(&world, &apply, &images(10)).await.exits(0);
    cli(&world, &format!("{apply} --max-prune 6"), &images(4)).await.exits(0);
    cli(&world, &apply, &images(1)).await.exits(0);
    assert_eq!(column(&cli(&world, "export -o json", "").await.exits(0), "name"), json!(["i0"]));
}

#[tokio::test]
async fn a_mistyped_scope_prunes_nothing_and_a_publisher_recovers_alone() {
    let mut world = World::with_consul().await;
    world.restrict().await;
    world.cli_as("admin", "setup").await.exits(0);
    let _ingress = world.service("ingress", &["ingress"]).up().await;
    for scope in ["dc1", "dc2"] {
        let entry = json!({"listeners": [{"port": 8443, "services": [{"name": "web"}]}]});
        let labels = json!({"repo": "shop"});
        let gateway =
            json!({"kind": "ingress", "scope": scope, "name": "edge", "labels": labels, "spec": {"entry": entry}});
        world.write(&format!("{scope}.json"), gateway.to_string());
    }
    let publisher = async |line: &str| world.cli_as("publisher", line).await;
    let right = format!("apply -f dc1.json {PRUNE} --wait");
    publisher(&right).await.exits(0);
    let before = last_sequence(&world).await;
    assert_has(publisher(&format!("apply -f dc2.json {PRUNE}")).await.exits(1).err, "in the scope `dc2`");
    assert_eq!(last_sequence(&world).await, before);

    for way_out in [right.as_str(), "delete ingress dc2 edge --withdraw"] {
        publisher("apply -f dc2.json").await.exits(0);
        publisher(way_out).await.exits(0);
        for line in [&right, &format!("diff -f dc1.json {PRUNE}"), "get --stuck 0s"] {
            publisher(line).await.exits(0);
        }
        assert_eq!(column(&publisher("export -o json").await.exits(0), "scope"), json!(["dc1"]));
    }
    assert_eq!(world.consul.gateway_names().await, ["edge"]);
}

#[tokio::test]
async fn a_deletion_of_what_nobody_has_named_lists_and_asks() {
    let (world, _resolver) = serving(&images(4)).await;
    let before = last_sequence(&world).await;
    for line in ["delete --all", "delete -l repo=shop", "delete image n1 --all --orphan"] {
        let said = cli(&world, line, "delete\n").await.exits(2).err;
        assert_has(&said, "\n  image n1 i3\n");
        assert_has(&said, "--yes");
    }
    let at_a_terminal = async |answer: &str| {
        let mut script = pillion_local::command("script");
        script.args(["--quiet", "--return", "--command", "$P delete --all --wait", "/dev/null"]);
        script.env("P", pillion().get_program()).env("NATS_URL", world.nats.url());
        run(script, answer.as_bytes()).await
    };
    assert_has(at_a_terminal("no\n").await.exits(1).out, "not confirmed");
    assert_eq!(last_sequence(&world).await, before);

    cli(&world, "delete image n1 i3 --wait", "").await.exits(0);
    cli(&world, "delete -f - --wait", &image("i2", 0)).await.exits(0);
    at_a_terminal("delete\n").await.exits(0);
    assert_eq!(column(&cli(&world, "get -o json", "").await.exits(0), "state"), json!(vec!["deleted"; 4]));
}

#[tokio::test]
async fn a_dry_run_changes_nothing_in_any_command_that_destroys() {
    let Some(mut storage) = Storage::start().await else { return };
    storage.publish("claim.a.disk.app", "v").await;
    storage.power_off("b");
    let world = &storage.world;
    let _resolver = world.service("resolver", &["resolver"]).up().await;
    cli(world, "apply -f - --wait", &images(3)).await.exits(0);
    world.bus.delete_and_wait("image.n1.i2").await;
    world.bus.apply("proxy.b.web", &json!({"proxy_id": "p"})).await;
    world.bus.apply_until("image.b.envoy", &spec(0), "ready").await;
    world.write("one.yaml", images(1));
    let before = world.bus.stream("PILLION_DESIRED").await["state"].take();
    for (line, words) in [
        ("delete --all", "image n1 i1 would be marked for deletion"),
        ("delete image n1 i0 --orphan --wait", "image n1 i0 would be marked for orphaning"),
        ("delete proxy b web --withdraw", "proxy b web would be withdrawn"),
        ("apply -f one.yaml --prune -l repo=shop", "image n1 i1 would be marked for deletion"),
        ("gc --older-than 0s", "image n1 i2"),
        ("node forget b --yes", "image b envoy would be abandoned"),
        ("volume detach disk v a --node-is-off --yes", "claim a disk.app would be"),
    ] {
        let mut command = pillion();
        command.args(line.split(' ')).env("NATS_URL", world.nats.url()).env("PILLION_DRY_RUN", "true");
        command.current_dir(world.directory());
        assert_has(run(command, b"").await.exits(0).out, words);
        assert_has(cli(world, &format!("{line} --dry-run"), "").await.exits(0).out, words);
    }
    let after = world.bus.stream("PILLION_DESIRED").await["state"].take();
    assert_eq!([&after["last_seq"], &after["messages"]], [&before["last_seq"], &before["messages"]]);
}

#[tokio::test]
async fn diff_exits_3_when_it_cannot_compare() {
    let mut world = World::new().await;
    cli(&world, "apply -f -", &image("a", 0)).await.exits(0);
    cli(&world, "diff -f -", &image("a", 1)).await.exits(1);
    cli(&world, "diff -f - -l repo=blog", &image("a", 0).replace("shop", "blog")).await.exits(3);
    world.write("a.yaml", image("a", 0));
    world.restrict().await;
    world.cli_as("node", "diff -f a.yaml").await.exits(3);
    world.nats.process = None;
    assert_has(cli(&world, "diff -f a.yaml", "").await.exits(3).err, "cannot connect");
}

#[tokio::test]
async fn what_a_terminal_would_obey_is_escaped_and_keeps_its_meaning() {
    const HIDDEN: &str = "\u{9b}\u{7f}\u{202e}\u{2066}\u{61c}\u{85}\u{2028}\u{200b}\u{1b}\u{e0041}";
    let labels = json!({format!("k{HIDDEN}"): format!("é店 {HIDDEN}[31m\n")});
    let file = json!({"kind": "image", "scope": "n1", "name": "a", "labels": labels, "spec": spec(0)}).to_string();
    let (world, _resolver) = serving(&image("b", 0)).await;
    world.write("a.json", file);
    let printed = async |line: &str, code| {
        let run = cli(&world, line, "").await.exits(code);
        assert!(!(run.out.clone() + &run.err).contains(|c| HIDDEN.contains(c)), "{line}: {run:?}");
        run
    };
    assert_has(printed("diff -f a.json", 1).await.out, r"é店 \u009b\u007f\u202e");
    printed("diff -f a.json -o json", 1).await.json();
    for line in ["validate -f a.json -o json", "apply -f a.json --wait -o json", "get -o json", "export -o json"] {
        assert_eq!(printed(line, 0).await.json()[0]["labels"], labels, "{line}");
    }
    cli(&world, "diff -f -", &printed("export", 0).await.out).await.exits(0);
    world.write("other.yaml", image("a", 0));
    assert_has(printed("apply -f other.yaml -l repo=shop", 1).await.err, r"\u202e");
}

#[tokio::test]
async fn no_ready_is_shown_or_waited_for_from_a_service_that_has_stopped() {
    let (world, mut resolver) = serving(&image("a", 0)).await;
    resolver.stop().await;
    let watching = |name: &str, arguments: &str| {
        let mut command = pillion();
        command.args(arguments.split(' ')).env("NATS_URL", world.nats.url()).current_dir(world.directory());
        Process::start(name, command, world.directory()).unwrap()
    };
    world.write("a.yaml", image("a", 0));
    let (watch, mut patient) = (watching("watch", "watch"), watching("patient", "apply -f a.yaml --timeout 1h"));
    let (table, one, waited) = tokio::join!(
        cli(&world, "get", ""),
        cli(&world, "get image n1 a -o json", ""),
        cli(&world, "apply -f a.yaml --wait", "")
    );
    assert_has(table.exits(0).out, "ServiceStopped: its service has stopped");
    assert_eq!(one.exits(0).json()["state"], "stalled");
    let waited = waited.exits(1);
    assert_has(waited.err, "its service has stopped");
    assert_has(waited.out, "ServiceStopped");
    until("the watch", async || watch.log().contains("ServiceStopped")).await;
    assert!(!watch.log().contains("ready") && patient.exit_status().is_none());

    resolver.start();
    until("the wait to end well", async || patient.exit_status().is_some_and(|status| status.success())).await;
    until("the watch", async || watch.log().contains("image n1 a: ready")).await;
}

#[tokio::test]
async fn a_mounted_claim_is_not_ready_while_its_nodes_service_is_stopped() {
    let Some(mut storage) = Storage::start().await else { return };
    let claim = "{kind: claim, scope: a, name: disk.app, spec: {volume: v}}";
    cli(&storage.world, "apply -f - --wait", claim).await.exits(0);
    cli(&storage.world, "apply -f - --wait", claim).await.exits(0);
    storage.node("a").service.stop().await;
    assert!(!cli(&storage.world, "get claim", "").await.exits(0).out.contains("ready"));
    cli(&storage.world, "apply -f - --timeout 3s", claim).await.exits(1);
}

/// The stream is one message short, and the status for that message is still there.
async fn one_message_short(lost: &str) -> (World, Service) {
    let (mut world, mut resolver) = serving(&image("a", 0)).await;
    let copy = world.copy_nats().await;
    cli(&world, lost, &image("a", 1)).await.exits(0);
    resolver.stop().await;
    world.rewind_streams(&copy, &["PILLION_DESIRED"]).await;
    (world, resolver)
}

#[tokio::test]
async fn an_old_status_is_not_taken_for_the_answer_to_a_message_with_its_sequence() {
    let (apply, delete) = ("apply -f - --timeout", "delete -f - --timeout");
    let case = async |lost: &str, next: &str, state: &str| {
        let (world, mut resolver) = one_message_short(&format!("{lost} 50s")).await;
        let old = world.bus.status("image.n1.a").await.unwrap();
        assert_has(cli(&world, &format!("{next} 3s"), &image("a", 2)).await.exits(1).err, "no service serves");
        assert_eq!(last_sequence(&world).await, old["generation"]);
        assert_eq!(cli(&world, "gc --older-than 0s", "").await.exits(0).out, "");
        assert_eq!(column(&cli(&world, "get -o json", "").await.exits(0), "state"), json!(["stalled"]));

        resolver.start();
        world.bus.status_where("image.n1.a", |new| new["digest"] != old["digest"] && new["state"] == state).await;
        cli(&world, &format!("{next} 50s"), &image("a", 2)).await.exits(0);
    };
    tokio::join!(case(apply, apply, "ready"), case(apply, delete, "deleted"), case(delete, apply, "ready"));
}

#[tokio::test]
async fn a_status_with_no_digest_still_answers_its_generation() {
    let (world, resolver) = serving(&image("a", 0)).await;
    // As an older service wrote it. This one would put it right, but not within an hour.
    drop(resolver);
    world.bus.expire_leases().await;
    let resolver = world.service("resolver", &["resolver"]).with("PILLION_RESYNC", "1h").up().await;
    until("its pass", async || resolver.metric("pillion_pass_duration_seconds_count").await > 0.0).await;
    let mut status = world.bus.status("image.n1.a").await.unwrap();
    status.as_object_mut().unwrap().retain(|field, _| field != "digest" && field != "stored_at");
    world.bus.request("$KV.pillion_status.image.n1.a", status.to_string().as_bytes()).await.unwrap();
    let waited = cli(&world, "apply -f - --wait -o json", &image("a", 0)).await.exits(0);
    assert_eq!(waited.json(), json!([status]));
    cli(&world, "get --stuck 0s", "").await.exits(0);
}

#[tokio::test]
async fn what_is_rewound_is_listed_sent_again_and_can_be_deleted() {
    let (mut world, _resolver) = serving(&(image("a", 0) + &image("same", 0))).await;
    let copy = world.copy_nats().await;
    cli(&world, "apply -f - --wait", &(image("a", 1) + &image("new", 0))).await.exits(0);
    world.rewind_nats(&copy).await;
    for key in ["image.n1.a", "image.n1.new"] {
        world.bus.status_where(key, |status| status["reason"] == "Rewound").await;
    }
    assert_eq!(column(&cli(&world, "get --stuck 0s -o json", "").await.exits(1), "name"), json!(["a", "new"]));
    let exported = cli(&world, "export -o json", "").await.exits(1);
    assert_eq!(column(&exported, "name"), json!(["same"]));
    for name in ["a", "new"] {
        assert_has(&exported.err, &format!("image n1 {name}: left out, since it is Rewound"));
    }
    assert_has(cli(&world, "diff -f -", &image("a", 0)).await.exits(1).out, "image n1 a: update\n  Rewound");
    let applied = cli(&world, "apply -f - --wait -o json", &image("a", 0)).await.exits(0);
    assert_eq!(applied.json()[0]["result"]["version"], "1.30.0");
    cli(&world, "delete image n1 new --wait", "").await.exits(0);
    cli(&world, "get --stuck 0s", "").await.exits(0);
}

#[tokio::test]
async fn gc_keeps_the_statuses_that_tell_a_stopped_service_of_lost_tombstones() {
    let (mut world, mut resolver) = serving(&image("a", 0)).await;
    let before_b = world.copy_nats().await;
    cli(&world, "apply -f - --wait", &image("b", 0)).await.exits(0);
    cli(&world, "delete -f - --wait", &(image("a", 0) + &image("b", 0))).await.exits(0);
    resolver.stop().await;
    world.rewind_streams(&before_b, &["PILLION_DESIRED", "KV_pillion_state"]).await;
    assert_eq!(cli(&world, "gc --older-than 0s", "").await.exits(0).out, "");
    assert_has(cli(&world, "export", "").await.exits(1).err, "image n1 a: left out, since it is Rewound");
    resolver.start();
    world.bus.status_where("image.n1.a", |status| status["reason"] == "Rewound").await;
    assert_eq!(cli(&world, "gc --older-than 0s", "").await.exits(0).out, "image n1 b\n");
}

const WANTED: &str = "claim.b.disk.app";

/// The node `a` is off, and the controller has started since.
async fn with_a_silent_node(prepare: impl AsyncFnOnce(&Storage)) -> Option<Storage> {
    let mut storage = Storage::start().await?;
    storage.power_off("a");
    storage.controller.stop().await;
    prepare(&storage).await;
    storage.controller.start();
    storage.controller.ready().await;
    Some(storage)
}

#[tokio::test]
async fn a_claim_with_no_hold_stops_holding_others_up_once_its_node_is_declared_off() {
    let (detach, silent) = ("volume detach disk v a --node-is-off --yes", "claim.a.disk.app");
    for (is_tombstoned, way_out) in [(false, detach), (true, detach), (false, "node forget a --yes")] {
        let claim = async |storage: &Storage| _ = storage.world.bus.apply(silent, &json!({"volume": "v"})).await;
        let Some(storage) = with_a_silent_node(claim).await else { return };
        let bus = &storage.world.bus;
        bus.status_where(silent, |status| status["reason"] == "NodeUnreachable").await;
        if is_tombstoned {
            bus.reaches(silent, bus.delete(silent).await, "NodeUnreachable").await;
        }
        let waiting = bus.apply_until(WANTED, &json!({"volume": "v"}), "NodeUnreachable").await;
        assert_has(&waiting["hint"], "pillion volume detach disk v a --node-is-off");
        cli(&storage.world, way_out, "").await.exits(0);
        bus.status_where(WANTED, |status| status["state"] == "ready").await;
        let left = column(&cli(&storage.world, "export claim -o json", "").await.exits(0), "scope");
        assert_eq!(left, if is_tombstoned || way_out != detach { json!(["b"]) } else { json!(["a", "b"]) });
    }
}

#[tokio::test]
async fn a_node_with_no_claim_can_be_declared_off() {
    let attach = async |storage: &Storage| _ = storage.plugin.state().attached.insert(("v".into(), "a".into()));
    let Some(storage) = with_a_silent_node(attach).await else { return };
    let world = &storage.world;
    let waiting = world.bus.apply_until(WANTED, &json!({"volume": "v"}), "NodeUnreachable").await;
    assert_has(&waiting["hint"], "--node-is-off");
    cli(world, "volume detach disk v a --node-is-off --yes", "").await.exits(0);
    world.bus.status_where(WANTED, |status| status["state"] == "ready").await;
    assert_eq!(column(&cli(world, "export claim -o json", "").await.exits(0), "scope"), json!(["b"]));
    assert_eq!(storage.plugin.state().violations, [""; 0]);
}

#[tokio::test]
async fn a_detach_that_failed_once_still_finishes_the_deletion_that_it_interrupted() {
    let Some(mut storage) = Storage::start().await else { return };
    let claim = "claim.a.disk.app";
    storage.publish(claim, "v").await;
    storage.power_off("a");
    let world = &storage.world;
    world.bus.reaches(claim, world.bus.delete(claim).await, "NodeUnreachable").await;
    storage.plugin.set_fate(|_| Some(Twist::Answer(tonic::Code::NotFound)));
    cli(world, "volume detach disk v a --node-is-off --yes", "").await.exits(1);
    cli(world, "volume detach disk v a --assume-detached --yes", "").await.exits(0);
    assert_eq!(world.bus.status(claim).await.unwrap()["state"], "deleted");
}

#[tokio::test]
async fn an_old_ready_is_not_believed_until_a_restarted_service_has_looked() {
    let world = World::with_consul().await;
    let mut writer = world.service("ingress", &["ingress"]).up().await;
    world.write("edge.yaml", "{kind: ingress, scope: dc1, name: edge, spec: {entry: {listeners: []}}}");
    world.cli(&["apply", "-f", "edge.yaml", "--wait"], "").await.exits(0);
    writer.kill();
    world.consul.delete("config/ingress-gateway/edge").await;
    // It stands by until the lease of the one that was killed has run out.
    writer.start();
    writer.ready().await;
    world.cli(&["apply", "-f", "edge.yaml", "--wait"], "").await.exits(0);
    assert_eq!(world.consul.gateway_names().await, ["edge"]);
}
