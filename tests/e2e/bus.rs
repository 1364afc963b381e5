//! The streams: their settings, their loss, a cluster of servers, and credentials.

use pillion_local::provision::{Dependency, NATS_NEWEST, NATS_OLDEST};
use pillion_tests::subjects::{Bootstrap, Form, Ingress};
use pillion_tests::suites::converged_on;
use pillion_tests::{Client, Cluster, Fault, Subject, World, assert_has, eventually, pillion, run};
use serde_json::json;

const STREAMS: [&str; 4] = ["PILLION_DESIRED", "KV_pillion_status", "KV_pillion_state", "KV_pillion_leases"];

#[tokio::test]
async fn setup_makes_streams_that_cannot_be_purged_and_can_be_run_again() {
    let world = World::new().await;
    assert_has(world.cli(&["get"], "").await.exits(1).err, "pillion setup");
    assert_has(world.cli(&["setup"], "").await.exits(0).out, "PILLION_DESIRED set up");
    assert_eq!(world.cli(&["setup"], "").await.exits(0).out.matches("unchanged").count(), 5);
    assert_has(world.cli(&["setup", "--replicas", "3"], "").await.exits(2).err, "needs a NATS cluster");
    for name in STREAMS {
        let config = world.bus.stream(name).await["config"].take();
        assert_eq!(
            json!([config["discard"], config["max_msgs_per_subject"], config["allow_rollup_hdrs"]]),
            json!(["new", 1, false])
        );
        assert!(config["first_seq"].as_u64() > Some(1_700_000_000_000_000));
        assert!(world.bus.request(&format!("$JS.API.STREAM.PURGE.{name}"), b"").await.unwrap()["error"].is_object());
    }
}

#[tokio::test]
async fn the_very_first_spec_survives_a_restart_of_nats_2_10_however_the_streams_were_made() {
    let mut world = World::on(&NATS_OLDEST).await;
    // One creator was cut off half-way, and then four run at once.
    world.to_nats.set(Fault::LoseReplyTo("$JS.API.STREAM.CREATE.PILLION_DESIRED"));
    world.cli(&["setup", "--nats", &world.to_nats.address], "").await.exits(1);
    for setup in futures::future::join_all([(); 4].map(|()| world.cli(&["setup"], ""))).await {
        setup.exits(0);
    }
    let generation = world.bus.apply("image.n1.a", &json!({})).await;
    world.restart_nats().await;
    let state = world.bus.stream(STREAMS[0]).await["state"].take();
    assert_eq!([&state["messages"], &state["first_seq"]], [1, generation]);
}

#[tokio::test]
async fn a_stream_that_would_lose_specs_is_refused() {
    let world = World::new().await;
    let config = json!({"name": STREAMS[0], "subjects": ["pillion.desired.>"], "first_seq": 1, "max_msgs_per_subject": 1, "max_age": 600_000_000_000_u64});
    world.bus.request("$JS.API.STREAM.CREATE.PILLION_DESIRED", config.to_string().as_bytes()).await.unwrap();
    assert_has(world.cli(&["setup"], "").await.exits(2).err, "max_age");
}

/// No disconnect tells the service, and the newest server gives a consumer no sign either.
async fn streams_are_deleted_under<S: Subject>(nats: &Dependency) {
    let (world, subject, status) = converged_on::<S>(nats).await;
    for name in STREAMS {
        assert_eq!(world.bus.request(&format!("$JS.API.STREAM.DELETE.{name}"), b"").await.unwrap()["success"], true);
    }
    world.cli(&["setup"], "").await.exits(0);
    world.bus.status_where(S::KEY, |back| *back == status).await;
    assert_eq!(subject.changes(&world), S::CHANGES);
    world.bus.apply_until(S::KEY, &S::spec(Form::Second), "ready").await;
    subject.check(&world, Some(Form::Second)).await.unwrap();
}

#[tokio::test]
async fn streams_made_anew_under_running_services_are_filled_again() {
    futures::join!(
        streams_are_deleted_under::<Bootstrap>(&NATS_NEWEST),
        streams_are_deleted_under::<Ingress>(&NATS_OLDEST)
    );
}

#[tokio::test]
async fn three_servers_carry_on_without_the_one_that_leads() {
    let world = World::new().await;
    let mut cluster = Cluster::start(world.directory()).await;
    let (urls, servers) = (cluster.urls(), &mut cluster.servers);
    eventually("the cluster", async || {
        let setup = world.cli(&["setup", "--replicas", "3", "--nats", &urls], "").await;
        if setup.code == Some(0) { Ok(()) } else { Err(setup) }
    })
    .await;
    let _resolver = world.service("resolver", &["resolver"]).with("NATS_URL", &urls).up().await;

    let desired = Client::connect(&servers[0].url()).await.stream(STREAMS[0]).await;
    assert_eq!(desired["config"]["num_replicas"], 3);
    let leader: usize = desired["cluster"]["leader"].as_str().unwrap()[1..].parse().unwrap();
    let bus = Client::connect(&servers[(leader + 1) % 3].url()).await;
    bus.apply_until("image.n1.a", &json!({"verify": "off", "versions": ["1.30.1"]}), "ready").await;
    servers[leader].process = None;
    let status = bus.apply_until("image.n1.a", &json!({"verify": "off", "versions": ["1.31.0"]}), "ready").await;
    assert_eq!(status["result"]["version"], "1.31.0");
}

#[tokio::test]
async fn credentials_work_and_are_never_printed() {
    let mut world = World::new().await;
    world.nats.arguments = ["--user", "ops", "--pass", "p@ss-word"].map(Into::into).into();
    world.nats.start().await.unwrap();
    let setup = async |url: String, variables: &[(&str, &str)]| {
        let mut command = pillion();
        command.arg("setup").env("NATS_URL", url).envs(variables.iter().copied());
        run(command, b"").await
    };
    setup(world.nats.url(), &[("NATS_USER", "ops"), ("NATS_PASSWORD", "p@ss-word")]).await.exits(0);
    setup(format!("nats://ops:p%40ss-word@{}", world.nats.address()), &[]).await.exits(0);
    let refused = setup(format!("nats://ops:wrong-word@{}", world.nats.address()), &[]).await.exits(1).err;
    assert_has(&refused, "authorization violation");
    assert!(!refused.contains("wrong-word"));

    let mut help = pillion();
    help.args(["get", "--help"]).env("NATS_URL", "nats://a:hush@b").env("NATS_PASSWORD", "hush");
    assert!(!run(help, b"").await.exits(0).out.contains("hush"));
}

/// Two updates that cross make nats-server 2.10 store each later message twice.
#[tokio::test]
async fn of_programs_that_make_the_streams_together_only_one_updates_each() {
    let world = World::new().await;
    world.to_nats.set(Fault::Delay(std::time::Duration::from_millis(60)));
    let setup = async || {
        let mut setup = pillion();
        setup.arg("setup").env("NATS_URL", &world.to_nats.address);
        run(setup, b"").await.exits(0)
    };
    futures::join!(setup(), setup(), setup());
    assert_eq!(world.to_nats.count("$JS.API.STREAM.UPDATE.PILLION_DESIRED"), 1);
}
