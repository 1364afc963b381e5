//! Command lines and files that were written for Consul's own commands.

use pillion_tests::{Run, World, assert_has, fake_program, run};
use serde_json::json;

const TILL: &str = "service {\n  name = \"till\"\n  port = 80\n  connect { sidecar_service {} }\n}\n";

async fn hook(world: &World, words: &str, more: &[&str]) -> Run {
    let mut command = world.hook(words);
    command.args(more).env("TMPDIR", world.directory());
    run(command, b"").await
}

#[tokio::test]
async fn what_follows_two_dashes_is_for_envoy_and_once_passes_over_it() {
    let world = World::with_consul().await;
    world.write("till.hcl", TILL);
    let printed = world.once("till.hcl").await.exits(0).out;
    assert_eq!(world.once("-sidecar-for till -envoy-binary absent -- -l debug").await.exits(0).out, printed);
    assert_eq!(hook(&world, "run -bootstrap -sidecar-for till -- -l debug", &[]).await.exits(0).out, printed);

    fake_program(&world.path("fake-envoy"), r#"echo "$@""#).await;
    let line = "run -sidecar-for till -envoy-binary ./fake-envoy -- -l debug --disable-hot-restart";
    let given = hook(&world, line, &[]).await.exits(0).out;
    assert!(
        given.ends_with(" -l debug --disable-hot-restart\n") && given.matches("hot-restart").count() == 1,
        "{given}"
    );
    assert_has(hook(&world, "run -sidecar-for till -- -c mine.json", &[]).await.exits(2).err, "--bootstrap FILE");
    assert_has(hook(&world, "run -sidecar-for till -token s3cret", &[]).await.exits(2).err, "CONSUL_HTTP_TOKEN");
    assert_has(
        hook(&world, "run till.hcl --bootstrap theirs.json", &[]).await.exits(2).err,
        "the program that writes it",
    );
    assert_has(
        hook(&world, "run --bootstrap till.hcl --timeout 0s", &[]).await.exits(1).err,
        "has no `dynamic_resources",
    );
}

#[tokio::test]
async fn once_refuses_a_resource_that_asks_for_a_relay() {
    let world = World::with_consul().await;
    let spec = json!({"relay": true, "services": [{"name": "till", "port": 80, "connect": {"sidecar_service": {}}}]});
    world.write("till.json", json!({"kind": "proxy", "scope": "n1", "name": "till", "spec": spec}).to_string());
    assert_has(world.once("till.json").await.exits(2).err, "use `run`");
}

#[tokio::test]
async fn the_common_address_templates_work_and_others_are_refused_by_name() {
    let world = World::with_consul().await;
    let gateway = "once -gateway mesh -register -address";
    hook(&world, gateway, &[r#"{{ GetInterfaceIP "lo" }}:8888"#, "-wan-address", r#"{{GetInterfaceIP "lo"}}"#])
        .await
        .exits(0);
    let registered = world.consul.get("agent/service/mesh-gateway").await;
    assert_eq!(json!([registered["Address"], registered["Port"]]), json!(["127.0.0.1", 8888]));
    assert_eq!(registered["TaggedAddresses"]["wan"]["Address"], "127.0.0.1");
    assert_has(
        hook(&world, gateway, &["{{ GetAllInterfaces }}"]).await.exits(2).err,
        "`GetAllInterfaces` is not supported",
    );
    assert_has(hook(&world, gateway, &[r#"{{ GetInterfaceIP "absent0" }}"#]).await.exits(2).err, "has no address");
}

#[tokio::test]
async fn nomads_arguments_for_a_bridge_network_get_a_hint_that_makes_them_work() {
    let world = World::with_consul().await;
    world.write("till.hcl", TILL);
    let nomads = "till.hcl -grpc-addr unix://alloc/tmp/consul_grpc.sock -admin-bind 127.0.0.2:19001 \
                  -address 127.0.0.1:19101 -proxy-id till-sidecar-proxy -bootstrap";
    assert_has(world.once(&format!("{nomads} --timeout 0s")).await.exits(1).err, "`-probe-addr`");
    let printed = world.once(&format!("{nomads} -probe-addr {}", world.agent.grpc_address())).await.exits(0).out;
    assert_has(printed, r#""path": "alloc/tmp/consul_grpc.sock""#);
}

#[tokio::test]
async fn files_and_directories_register_what_consuls_own_command_does() {
    let world = World::with_consul().await;
    std::fs::create_dir_all(world.path("consul.d/nested")).unwrap();
    world.write(
        "consul.d/agent.hcl",
        "datacenter = \"dc1\"\nserver = false\nports { grpc = 8502 }\nconnect { enabled = true }\n",
    );
    world.write("consul.d/b.json", r#"{"log_level": "info", "service": {"id": "", "name": "b", "port": 2}}"#);
    world.write("consul.d/c.hcl", "service {\n  name = \"c\"\n}\ncheck {\n  name = \"disk\"\n  ttl = \"1h\"\n}\n");
    world.write("consul.d/notes.txt", "not for Consul");
    world.write("consul.d/nested/d.hcl", "service {\n  name = \"d\"\n}\n");
    let held = async || (world.consul.service_ids().await, world.consul.get("agent/checks").await);

    let said = world.once("consul.d").await.exits(0).err;
    assert_has(said, "`check` is outside any `service`");
    let ours = held().await;
    assert_eq!(ours.0, ["b", "c"]);
    hook(&world, "deregister consul.d", &[]).await.exits(0);
    assert_eq!(held().await.0, [""; 0]);
    run(world.consul_command("services register consul.d"), b"").await.exits(0);
    assert_eq!(held().await, ours);

    for (slip, words) in
        [("servce {\n  name = \"e\"\n}\n", "did you mean `service`"), ("port = 80\n", "inside a `service`")]
    {
        world.write("consul.d/slip.hcl", slip);
        assert_has(world.once("consul.d").await.exits(2).err, words);
    }
    assert_has(world.once("secrets").await.exits(2).err, "holds neither a service");
}
