//! Programs that share no code with pillion.

use pillion_local::provision::{NATS_NEWEST, NATS_OLDEST, PYTHON, PYTHON_LIBRARIES};
use pillion_local::{Process, command};
use pillion_tests::subjects::{Bootstrap, Csi, Form, Ingress, Resolver};
use pillion_tests::{Run, Subject, World, eventually, program, run};
use serde_json::json;

use crate::repository;

async fn python(world: &World, script: &str, input: &str) -> Run {
    let mut python = command(program(&PYTHON));
    python.args(["-c", script]).env("PYTHONPATH", program(&PYTHON_LIBRARIES)).env("NATS_URL", world.nats.url());
    python.current_dir(repository(""));
    run(python, input.as_bytes()).await.exits(0)
}

#[tokio::test]
async fn the_readmes_python_client_works_on_both_versions_of_nats() {
    let readme = std::fs::read_to_string(repository("README.md")).unwrap();
    let (script, rest) = readme.split_once("```python\n").unwrap().1.split_once("```\n").unwrap();
    let shown = rest.split("```").nth(1).unwrap().trim_start();
    for nats in [NATS_OLDEST, NATS_NEWEST] {
        let world = World::on(&nats).await;
        let _resolver = world.service("resolver", &["resolver"]).up().await;
        assert_eq!(python(&world, script, "").await.out, shown);
    }
}

#[tokio::test]
async fn the_example_pager_reports_what_was_wrong_before_it_started_and_each_change_since() {
    let mut world = World::new().await;
    let _resolver = world.service("resolver", &["resolver"]).up().await;
    let (good, bad) = (json!({"versions": ["1.30.1"], "verify": "off"}), json!({"rol": "gateway"}));
    world.bus.apply_until("image.n1.old", &bad, "rejected").await;
    let mut python = command(program(&PYTHON));
    python.arg(repository("examples/pager.py")).env("PYTHONPATH", program(&PYTHON_LIBRARIES));
    python.env("NATS_URL", format!("nats://{}", world.to_nats.address));
    let pager = Process::start("pager", python, world.directory()).unwrap();
    let says = async |words| {
        eventually(words, async || if pager.log().contains(words) { Ok(()) } else { Err(pager.log()) }).await
    };
    says("PAGE image n1 old: InvalidMessage: spec.rol: unknown field").await;

    world.restart_nats().await;
    world.bus.apply_until("image.n1.old", &good, "ready").await;
    says("RESOLVED image n1 old").await;
    world.bus.apply("image.n1.new", &bad).await;
    says("PAGE image n1 new").await;
    assert_eq!(pager.log().matches("PAGE").count(), 2);
}

#[tokio::test]
async fn real_messages_and_statuses_fit_the_published_schemas() {
    let mut world = World::with_consul().await;
    let _csi = Csi::start(&mut world).await;
    let _others =
        futures::future::join_all(["resolver", "bootstrap", "ingress"].map(|name| world.service(name, &[name]).up()))
            .await;
    let examples = world
        .cli(&["validate", "-o", "json", "-f", repository("examples").to_str().unwrap()], "")
        .await
        .exits(0)
        .json();
    let mut cases: Vec<_> =
        examples.as_array().unwrap().iter().map(|example| json!([example["kind"], "desired", example, true])).collect();

    let _node = world.service("node", &["node"]).up().await;
    cases.push(json!(["node", "status", world.bus.reaches("node.n1.agent", 0, "ready").await, true]));
    let specs = [
        (Resolver::KEY, Resolver::spec(Form::First)),
        (Bootstrap::KEY, Bootstrap::spec(Form::First)),
        (Ingress::KEY, Ingress::spec(Form::First)),
        (Csi::KEY, Csi::spec(Form::First)),
        (Csi::VOLUME, Csi::volume()),
    ];
    for (key, spec) in specs {
        let kind = key.split('.').next().unwrap();
        let ready = world.bus.apply_until(key, &spec, "ready").await;
        let rejected = world.bus.apply_until(key, &json!({"typo": 1}), "rejected").await;
        cases.extend(
            [ready, rejected, world.bus.delete_and_wait(key).await].map(|status| json!([kind, "status", status, true])),
        );
        cases
            .extend([json!({"spec": spec}), json!({"deleted": true})].map(|good| json!([kind, "desired", good, true])));
        cases.extend(
            [json!({}), json!({"spec": {"typo": 1}}), json!({"spec": spec, "deleted": true})]
                .map(|bad| json!([kind, "desired", bad, false])),
        );
    }
    let script = r#"
import json, sys, jsonschema
for kind, side, message, valid in json.load(sys.stdin):
    schema = json.load(open(f"schemas/json/{kind}.{side}.json"))
    jsonschema.Draft7Validator.check_schema(schema)
    errors = list(jsonschema.Draft7Validator(schema).iter_errors(message))
    assert valid == (not errors), (message, errors)
    print("ok")
"#;
    assert_eq!(python(&world, script, &json!(cases).to_string()).await.out.lines().count(), cases.len());
}
