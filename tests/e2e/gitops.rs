//! Running a fleet from files: labels, `apply --prune`, `diff`, `delete --orphan` and `export`.

use std::os::unix::fs::MetadataExt;

use pillion_tests::subjects::{Bootstrap, Csi, Ingress};
use pillion_tests::suites::converged;
use pillion_tests::{Fault, Run, Subject, World, assert_has, path_in, pillion, run, until};
use serde_json::{Value, json};

/// White space separates the arguments.
pub(crate) async fn cli(world: &World, arguments: &str, input: &str) -> Run {
    world.cli(&arguments.split_whitespace().collect::<Vec<_>>(), input).await
}

/// One field of each item in a JSON list.
pub(crate) fn column(run: &Run, field: &str) -> Value {
    run.json().as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}

fn gateway(name: &str, repo: &str) -> String {
    let entry = json!({"listeners": [{"port": 8443, "services": [{"name": name}]}]});
    format!(
        "---\n{}\n",
        json!({"kind": "ingress", "scope": "dc1", "name": name, "labels": {"repo": repo}, "spec": {"entry": entry}})
    )
}

fn image(name: &str, version: &str) -> String {
    format!("---\n{{kind: image, scope: n1, name: {name}, spec: {{verify: 'off', versions: ['{version}']}}}}\n")
}

async fn last_sequence(world: &World) -> Value {
    world.bus.stream("PILLION_DESIRED").await["state"]["last_seq"].take()
}

#[tokio::test]
async fn one_of_two_repositories_prunes_and_exactly_its_gateway_goes() {
    let world = World::with_consul().await;
    let _ingress = world.service("ingress", &["ingress"]).up().await;
    let (shop, prune) = (gateway("cart", "shop"), "-f - --prune -l repo=shop");
    cli(&world, &format!("apply {prune} --wait"), &(shop.clone() + &gateway("old", "shop"))).await.exits(0);
    cli(&world, "apply -f - --prune -l repo=blog --wait", &gateway("blog", "blog")).await.exits(0);
    assert_eq!(column(&cli(&world, "get -l repo=shop -o json", "").await.exits(0), "name"), json!(["cart", "old"]));
    assert_eq!(column(&cli(&world, "export -l repo=blog -o json", "").await.exits(0), "name"), json!(["blog"]));

    let before = last_sequence(&world).await;
    let shown = cli(&world, &format!("diff {prune} -o json"), &shop).await.exits(1);
    assert_eq!([column(&shown, "name"), column(&shown, "action")], [json!(["old"]), json!(["delete"])]);
    assert_eq!(shown.json()[0]["consul"][0]["action"], "delete");
    for (arguments, files, code, words) in [
        ("-f - --prune", shop.clone(), 2, "--selector"),
        ("-f - --prune -l repo=", shop.clone(), 2, "neither empty"),
        ("-f - --prune -l repo!=blog", shop.clone(), 2, "the only comparison"),
        (prune, "# all gone\n".into(), 2, "no resources"),
        (prune, gateway("cart", "blog"), 2, "lacks the labels repo=shop"),
        (prune, shop.clone() + &gateway("blog", "shop"), 1, "ingress dc1 blog is labelled repo=blog"),
    ] {
        assert_has(cli(&world, &format!("apply {arguments}"), &files).await.exits(code).err, words);
    }
    assert_eq!(last_sequence(&world).await, before);

    let others = async || {
        [world.consul.get("config/ingress-gateway/blog").await, world.consul.get("config/ingress-gateway/cart").await]
    };
    let untouched = others().await;
    cli(&world, &format!("apply {prune} --wait"), &shop).await.exits(0);
    assert_eq!((world.consul.gateway_names().await, others().await), (vec!["blog".into(), "cart".into()], untouched));
    assert_eq!(cli(&world, &format!("diff {prune}"), &shop).await.exits(0).out, "");

    assert_has(cli(&world, "delete -f -", &gateway("blog", "shop")).await.exits(1).err, "is labelled repo=blog");
    let by_team = gateway("blog", "shop").replace("repo", "team");
    assert_has(cli(&world, "apply -f - -l team=shop", &by_team).await.exits(1).err, "is labelled repo=blog");
    std::fs::create_dir(world.path("repo")).unwrap();
    world.write("repo/cart.yaml", &shop);
    std::os::unix::fs::symlink(world.path("secrets"), world.path("repo/linked")).unwrap();
    assert_has(cli(&world, "apply -f repo --prune -l repo=shop", "").await.exits(2).err, "would be pruned");

    let renamed = gateway("cart", "shop")
        .replace(r#""entry":{"#, r#""entry":{"name":"cart","#)
        .replace(r#""name":"cart","scope""#, r#""name":"basket","scope""#);
    let ended = cli(&world, &format!("apply {prune} --wait -o json"), &renamed).await.exits(0);
    assert_eq!(
        [column(&ended, "name"), column(&ended, "state")],
        [json!(["basket", "cart"]), json!(["ready", "deleted"])]
    );

    cli(&world, "delete -l repo=blog --yes --wait", "").await.exits(0);
    assert_eq!(world.consul.gateway_names().await, ["cart"]);
}

#[tokio::test]
async fn watch_shows_only_what_has_the_labels() {
    let world = World::with_consul().await;
    let _ingress = world.service("ingress", &["ingress"]).up().await;
    let mut command = pillion();
    command.args(["watch", "-l", "repo=shop", "--nats", &world.nats.url()]);
    let watch = pillion_local::Process::start("watch", command, world.directory()).unwrap();
    cli(&world, "apply -f - --wait", &gateway("blog", "blog")).await.exits(0);
    cli(&world, "apply -f - --wait", &gateway("cart", "shop")).await.exits(0);
    cli(&world, "delete ingress dc1 cart", "").await.exits(0);
    until("the deletion", async || watch.log().contains("cart: deleted")).await;
    assert!(!watch.log().contains("blog"), "{}", watch.log());
}

#[tokio::test]
async fn apply_sends_only_what_changed_and_diff_needs_no_service() {
    let world = World::new().await;
    let files = image("a", "1.30.1") + &image("b", "1.30.1");
    assert_eq!(column(&cli(&world, "diff -f - -o json", &files).await.exits(1), "action"), json!(["create", "create"]));
    cli(&world, "apply -f -", &files).await.exits(0);
    let respelt =
        "kind: image\nname: a\nscope: n1\nlabels: {}\nspec: {versions: ['1.30.1'], platform: null, verify: 'off'}\n";
    assert_has(cli(&world, "apply -f -", respelt).await.exits(0).out, "image n1 a unchanged");

    let files = image("a", "1.30.1") + &image("b", "1.31.0");
    let shown = cli(&world, "diff -f -", &files).await.exits(1);
    assert_eq!(shown.out, "image n1 b: update\n  ~ spec.versions[0]: \"1.30.1\" -> \"1.31.0\"\n");
    assert_eq!(column(&cli(&world, "apply -f - -o json", &files).await.exits(0), "sent"), json!([false, true]));
    assert_eq!(column(&cli(&world, "apply -f - -o json --force", &files).await.exits(0), "sent"), json!([true, true]));

    let (_resolver, before) = (world.service("resolver", &["resolver"]).up().await, last_sequence(&world).await);
    for _ in 0..2 {
        assert_eq!(
            column(&cli(&world, "apply -f - --wait -o json", &files).await.exits(0), "state"),
            json!(["ready", "ready"])
        );
    }
    assert_eq!(last_sequence(&world).await, before);
}

#[tokio::test]
async fn a_delayed_write_does_not_replace_a_newer_one() {
    let world = World::new().await;
    for arguments in ["apply -f -", "delete -f -"] {
        cli(&world, "apply -f -", &image("a", "1.29.0")).await.exits(0);
        let (strikes, mut command) = (world.to_nats.strikes(), pillion());
        world.to_nats.set(Fault::Hold("PUB pillion.desired.image.n1.a"));
        command.args(arguments.split(' ')).env("NATS_URL", &world.to_nats.address);
        let overtake = async {
            until("the write to be held", async || world.to_nats.strikes() > strikes).await;
            cli(&world, "apply -f -", &image("a", "1.31.0")).await.exits(0);
            world.to_nats.set(Fault::None);
        };
        let older = image("a", "1.30.1");
        let (delayed, ()) = tokio::join!(run(command, older.as_bytes()), overtake);
        assert_has(delayed.exits(1).err, "was changed after it was read");
        cli(&world, "diff -f -", &image("a", "1.31.0")).await.exits(0);
    }
}

#[tokio::test]
async fn a_second_apply_heals_an_unchanged_claim_that_stalled_or_was_refused() {
    let (world, _csi, _) = converged::<Csi>().await;
    let claim = |name: &str| format!("---\n{{kind: claim, scope: n1, name: {name}, spec: {{volume: late}}}}\n");
    let volume = "---\n{kind: volume, scope: dir, name: late, spec: {external_id: late, access_mode: multi-node-multi-writer}}\n";
    assert_has(cli(&world, "apply -f - --wait", &claim("dir.early")).await.exits(1).out, "VolumeUnknown");
    cli(&world, "apply -f - --wait", &(claim("dir.early") + volume)).await.exits(0);

    assert_has(cli(&world, "apply -f - --wait", &claim("dir.app")).await.exits(1).err, "was rejected");
    assert_eq!(column(&cli(&world, "apply -f - -o json", &claim("dir.app")).await.exits(0), "sent"), json!([true]));
    cli(&world, "delete claim --all --yes --wait", "").await.exits(0);
}

#[tokio::test]
async fn an_orphan_loses_its_marks_and_nothing_else() {
    let (world, _bootstrap, _) = converged::<Bootstrap>().await;
    let _ingress = world.service("ingress", &["ingress"]).up().await;
    let entry =
        json!({"meta": {"team": "a"}, "listeners": [{"port": 80, "protocol": "http", "services": [{"name": "api"}]}]});
    world.bus.apply_until("ingress.dc1.edge", &json!({"entry": entry, "manage_protocols": true}), "ready").await;
    let read = async || {
        let mut services = world.consul.get("agent/services").await;
        let mut found: Vec<_> = services.as_object_mut().unwrap().values_mut().map(Value::take).collect();
        found.extend([
            world.consul.get("config/ingress-gateway/edge").await,
            world.consul.get("config/service-defaults/api").await,
        ]);
        let marks = found.iter().filter(|object| object["Meta"].to_string().contains("pillion-")).count();
        for object in found.iter_mut().map(|object| object.as_object_mut().unwrap()) {
            // A newer Consul's hash covers the marks, and it gives a sidecar a virtual address in its own time.
            object.retain(|key, _| !["Meta", "ModifyIndex", "Hash"].contains(&key.as_str()));
            if let Some(Value::Object(addresses)) = object.get_mut("TaggedAddresses") {
                addresses.remove("consul-virtual");
            }
            object.retain(|key, value| key != "TaggedAddresses" || *value != json!({}));
        }
        (marks, found, std::fs::read(world.path("proxies/app/envoy-bootstrap.json")).unwrap())
    };
    let (marks, objects, file) = read().await;
    assert_eq!(marks, 4);
    cli(&world, "delete --all --yes --orphan --wait", "").await.exits(0);
    assert_eq!(read().await, (0, objects, file));
    assert_eq!(world.consul.get("config/ingress-gateway/edge").await["Meta"], json!({"team": "a"}));
    world.bus.apply_until("ingress.dc1.edge", &json!({"entry": entry}), "NotOwned").await;
}

#[tokio::test]
async fn a_claim_that_holds_a_volume_is_not_orphaned() {
    let (world, _csi, _) = converged::<Csi>().await;
    world.bus.status_where(Csi::VOLUME, |status| status["result"]["holders"][0]["step"] == "published").await;
    let before = last_sequence(&world).await;
    assert_has(
        cli(&world, "delete claim n1 dir.app --orphan", "").await.exits(1).err,
        "claim n1 dir.app still holds volume dir db",
    );
    assert_eq!(last_sequence(&world).await, before);
}

#[tokio::test]
async fn an_export_restores_an_empty_nats_and_nothing_that_runs_is_touched() {
    for services_survive in [true, false] {
        let (mut world, bootstrap, _) = converged::<Bootstrap>().await;
        let (mut bootstrap, mut csi) = (bootstrap, Csi::start(&mut world).await);
        let mut others =
            [world.service("ingress", &["ingress"]).up().await, world.service("resolver", &["resolver"]).up().await];
        let form = pillion_tests::subjects::Form::First;
        world.bus.apply_until(Ingress::KEY, &Ingress::spec(form), "ready").await;
        let mounted = path_in(&world.bus.apply_until(Csi::KEY, &Csi::spec(form), "ready").await);
        let labels =
            json!({"a": "no", "b": "1.10", "c": "null", "d": "x: y #z\n", "e": "0x10", "f": " ~", "<<": "---"});
        let message = json!({"labels": labels, "spec": {"verify": "off", "versions": ["1.30.1"]}});
        world.bus.reaches("image.n1.envoy", world.bus.send("image.n1.envoy", &message).await, "ready").await;
        let exported = cli(&world, "export", "").await.exits(0).out;
        cli(&world, "diff -f -", &exported).await.exits(0);

        let file = world.path("proxies/app/envoy-bootstrap.json");
        let traces = |world: &World, csi: &Csi| {
            let written = std::fs::metadata(&file).map(|file| (file.ino(), file.modified().unwrap())).unwrap();
            (
                world.to_consul.count("PUT /") + world.to_consul.count("DELETE /"),
                written,
                csi.node.effects(),
                mounted.exists(),
            )
        };
        let before = traces(&world, &csi);
        if !services_survive {
            others.iter_mut().chain(bootstrap.services()).chain(csi.services()).for_each(|service| service.kill());
        }
        world.empty_nats().await;
        if !services_survive {
            others.iter_mut().chain(bootstrap.services()).chain(csi.services()).for_each(|service| service.start());
        }
        for service in others.iter().chain(&*bootstrap.services()).chain(&*csi.services()) {
            service.ready().await;
        }
        world.bus.status_where(Bootstrap::KEY, |_| true).await;
        assert_has(
            cli(&world, "export", "").await.exits(1).err,
            "proxy n1 app: left out, since NATS has lost its spec",
        );
        assert_has(cli(&world, "get proxy --stuck 0s", "").await.exits(1).out, "SpecLost");
        let restored = cli(&world, "apply -f - --timeout 50s -o json", &exported).await.exits(0);
        assert_eq!(column(&restored, "state"), json!(["ready", "ready", "ready", "ready", "ready"]));
        for service in [&others[0], &bootstrap.services()[0], &csi.services[0]] {
            service.more_passes().await;
        }
        assert_eq!(traces(&world, &csi), before, "services survive: {services_survive}");
        assert_eq!(cli(&world, "export", "").await.exits(0).out, exported);
    }
}

#[tokio::test]
async fn an_export_keeps_unfinished_tombstones_and_names_what_it_lacks() {
    let world = World::new().await;
    cli(&world, "apply -f -", &(image("a", "1.30.1") + &image("b", "1.30.1"))).await.exits(0);
    world.bus.delete("image.n1.a").await;
    world.bus.send_bytes("image.n1.b", b"?").await;
    let exported = cli(&world, "export -o json", "").await.exits(1);
    assert_eq!(exported.json(), json!([{"kind": "image", "scope": "n1", "name": "a", "deleted": true}]));
    assert_has(exported.err, "image n1 b: left out, since its last message is invalid");
    assert_has(cli(&world, "export proxy", "").await.exits(1).err, "nothing to export");

    cli(&world, "delete image n1 b --orphan", "").await.exits(0);
    assert_eq!(column(&cli(&world, "delete --all --yes -o json", "").await.exits(0), "name"), json!(["a"]));
}
