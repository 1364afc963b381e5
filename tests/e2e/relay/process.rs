//! `run` as a process: what it does on each signal, and what it leaves.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use pillion_local::provision::ENVOY;
use pillion_local::{Process, Signal};
use pillion_tests::{
    JwtIssuer, World, assert_has, children_of, eventually, fake_program, program, run, skip_unless, until,
    until_answered,
};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};

use super::Pair;

fn private_directories(world: &World) -> Vec<PathBuf> {
    let all = fs::read_dir(world.directory()).unwrap().flatten().map(|entry| entry.path());
    all.filter(|path| path.file_name().unwrap().to_string_lossy().starts_with("pillion-run-")).collect()
}

fn is_running(process: u32) -> bool {
    fs::read_to_string(format!("/proc/{process}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

async fn exit_code(process: &mut Process) -> Option<i32> {
    eventually("it to end", async || process.exit_status().ok_or("it runs")).await.code()
}

#[tokio::test]
async fn on_sigterm_it_deregisters_and_lets_an_open_connection_finish() {
    let world = World::with_acls().await;
    let pair = Pair::on(&world).await;
    let mut api = pair.api.start(&world, pair.api.command(&world, &pair.mesh, "api.json --drain-timeout 1m")).await;
    let _client = pair.client.run(&world, &pair.mesh).await;
    until_answered(pair.upstream.number, None).await;
    let served = async || pair.api.admin_page("/stats?filter=^cluster.local_app.upstream_cx_total$").await;
    let (envoy, before) = (children_of(api.id())[0], served().await);
    let mut open = TcpStream::connect(pair.upstream.address()).await.unwrap();
    open.write_all(b"GET / HTTP/1.1\r\n").await.unwrap();
    until("the connection to arrive", async || served().await != before).await;

    api.signal(Signal::TERM);
    pair.api.until_readyz_says("stopping").await;
    until("Envoy to drain", async || pair.api.admin_page("/ready").await.contains("DRAINING")).await;
    assert_eq!(world.consul.service_ids().await, ["client", "client-sidecar-proxy"]);
    let mut response = String::new();
    open.write_all(b"\r\n").await.unwrap();
    open.read_to_string(&mut response).await.unwrap();
    assert!(response.ends_with("hello"), "{response}");
    drop(open);

    assert_eq!(exit_code(&mut api).await, Some(0));
    assert!(!is_running(envoy));
    assert_eq!(private_directories(&world).len(), 1);
}

#[tokio::test]
async fn after_sigkill_no_envoy_is_left_and_it_starts_again() {
    let world = World::with_acls().await;
    let pair = Pair::on(&world).await;
    let (api, _client) = (pair.api.run(&world, &pair.mesh).await, pair.client.run(&world, &pair.mesh).await);
    let envoy = children_of(api.id())[0];
    drop(api);
    until("Envoy to end", async || !is_running(envoy)).await;

    let mut api = pair.api.run(&world, &pair.mesh).await;
    pair.assert_intentions_decide(&world).await;
    assert_eq!(private_directories(&world).len(), 2);
    assert_eq!(api.stop().await.unwrap().code(), Some(0));
    assert_eq!(world.consul.service_ids().await, ["client", "client-sidecar-proxy"]);
}

#[tokio::test]
async fn it_registers_again_what_the_agent_forgets_and_ends_no_maintenance_for_a_new_token() {
    let world = World::with_acls().await;
    let pair = Pair::on(&world).await;
    let _runs = (pair.api.run(&world, &pair.mesh).await, pair.client.run(&world, &pair.mesh).await);
    for id in ["api", "api-sidecar-proxy"] {
        world.consul.put(&format!("agent/service/deregister/{id}"), &json!({})).await;
        until("it to be back", async || world.consul.service_ids().await.len() == 4).await;
        pair.assert_intentions_decide(&world).await;
    }

    world.consul.put("agent/service/maintenance/api?enable=true", &json!({})).await;
    let streams = pair.api.metric("pillion_xds_streams_total").await;
    world.service_identity("api").await;
    until("the new token", async || pair.api.metric("pillion_xds_streams_total").await > streams).await;
    assert_has(world.consul.get("agent/checks").await, "_service_maintenance:api");
}

#[tokio::test]
async fn it_deregisters_nothing_that_another_program_has_registered() {
    let world = World::with_acls().await;
    let pair = Pair::on(&world).await;
    let register = async || {
        let once = pair.api.configure(&world, &pair.mesh, world.hook("once api.json"));
        run(once, b"").await.exits(0);
    };
    let mut replaced = pair.api.run(&world, &pair.mesh).await;
    register().await;
    assert_eq!(replaced.stop().await.unwrap().code(), Some(0));
    assert_eq!(world.consul.service_ids().await, ["api", "api-sidecar-proxy"]);

    let mut guest = pair.api.start(&world, pair.api.command(&world, &pair.mesh, "-sidecar-for api")).await;
    assert_eq!(guest.stop().await.unwrap().code(), Some(0));
    assert_eq!(world.consul.service_ids().await, ["api", "api-sidecar-proxy"]);
}

#[tokio::test]
async fn a_stop_that_cannot_deregister_says_so_and_fails() {
    let mut world = World::with_acls().await;
    let pair = Pair::on(&world).await;
    let mut api = pair.api.run(&world, &pair.mesh).await;
    world.agent.process = None;
    api.signal(Signal::TERM);
    assert_eq!(exit_code(&mut api).await, Some(1));
    assert_has(api.log(), "cannot deregister: ConsulUnreachable");
}

#[tokio::test]
async fn a_stop_in_the_middle_of_the_start_undoes_the_registration_and_the_login() {
    let world = World::with_acls().await;
    let pair = Pair::on(&world).await;
    world.write("jwt", JwtIssuer::trusted_by(&world.consul).await.sign("api", 3600));
    // This gRPC port takes a connection, and never answers.
    let mute = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let arguments =
        format!("api.json --auth-method pods --bearer-token-file jwt -grpc-addr {}", mute.local_addr().unwrap());
    let mut api = Process::start("run", pair.api.command(&world, &pair.mesh, &arguments), world.directory()).unwrap();
    until("the registration", async || world.consul.service_ids().await.len() == 2).await;
    api.signal(Signal::TERM);
    assert_eq!(exit_code(&mut api).await, Some(1));
    assert_eq!(world.consul.service_ids().await, [""; 0]);
    assert!(world.consul.get("acl/tokens?authmethod=pods").await.as_array().is_none_or(Vec::is_empty));
}

#[tokio::test]
async fn an_envoy_that_fails_or_cannot_start_leaves_nothing_registered() {
    let world = World::with_acls().await;
    let pair = Pair::on(&world).await;
    fake_program(&world.path("fake-envoy"), "kill -SEGV $$").await;
    for (program, code, words) in [
        ("./fake-envoy", 139, "Envoy has ended, with the code 139"),
        ("./absent", 1, "name it with --envoy-binary"),
        ("./api.json", 1, "built for this machine"),
    ] {
        let command = pair.api.command(&world, &pair.mesh, &format!("api.json -envoy-binary {program}"));
        assert_has(run(command, b"").await.exits(code).err, words);
        assert_eq!((world.consul.service_ids().await, private_directories(&world)), (vec![], vec![]));
    }
}

#[tokio::test]
async fn as_a_first_process_it_reaps_orphans_forwards_signals_and_gives_envoys_exit_code() {
    if skip_unless(rustix::process::geteuid().is_root(), "root, for a PID namespace") {
        return;
    }
    let world = World::with_acls().await;
    let pair = Pair::on(&world).await;
    let script = "trap 'exit 7' USR1; (sh -c 'touch orphan-has-run' &); while sleep 0.05; do :; done";
    fake_program(&world.path("fake-envoy"), script).await;
    let inner = pair.api.command(&world, &pair.mesh, "api.json -envoy-binary ./fake-envoy");
    let mut command = Command::new("unshare");
    command.args(["--pid", "--kill-child"]).arg(inner.get_program()).args(inner.get_args());
    let mut outer = Process::start("run", pair.api.configure(&world, &pair.mesh, command), world.directory()).unwrap();
    until("the orphan", async || world.path("orphan-has-run").exists()).await;
    let first = children_of(outer.id())[0];
    until("it to be reaped", async || children_of(first).len() == 1).await;

    rustix::process::kill_process(rustix::process::Pid::from_raw(first as i32).unwrap(), Signal::USR1).unwrap();
    assert_eq!(exit_code(&mut outer).await, Some(7));
    assert_eq!(world.consul.service_ids().await, [""; 0]);
}

/// The status with which the relay itself ends a call.
async fn status_of_call(socket: &Path, method: &str) -> String {
    let (sender, connection) = h2::client::handshake(UnixStream::connect(socket).await.unwrap()).await.unwrap();
    tokio::spawn(connection);
    let request = http::Request::post(format!("http://relay{method}")).header("content-type", "application/grpc");
    let (response, _) = sender.ready().await.unwrap().send_request(request.body(()).unwrap(), true).unwrap();
    let response = response.await.unwrap();
    format!("{:?} {:?}", response.headers()["grpc-status"], response.headers()["grpc-message"])
}

#[tokio::test]
async fn only_envoys_user_can_reach_the_socket_and_only_xds_passes() {
    if skip_unless(rustix::process::geteuid().is_root(), "root, to become another user") {
        return;
    }
    let world = World::with_acls().await;
    let pair = Pair::on(&world).await;
    fs::set_permissions(world.directory(), fs::Permissions::from_mode(0o755)).unwrap();
    // The original may be in a directory that only root can enter.
    assert!(Command::new("cp").arg(program(&ENVOY)).arg(world.path("envoy")).status().unwrap().success());
    let arguments = "api.json --output-owner 4321:4321 -envoy-binary ./envoy";
    let api = pair.api.start(&world, pair.api.command(&world, &pair.mesh, arguments)).await;
    assert_eq!(fs::metadata(format!("/proc/{}", children_of(api.id())[0])).unwrap().uid(), 4321);

    let directory = private_directories(&world).remove(0);
    let socket = directory.join("xds.sock");
    let access = [&directory, &socket].map(|path| fs::metadata(path).map(|it| (it.uid(), it.mode() & 0o777)).unwrap());
    assert_eq!(access, [(4321, 0o700), (4321, 0o600)]);
    for method in ["/hashicorp.consul.connectca.ConnectCAService/Sign", "/hashicorp.consul.acl.ACLService/Logout"] {
        assert_eq!(status_of_call(&socket, method).await, r#""12" "the relay passes only xDS""#);
    }
    pair.api.until_readyz_says("ok").await;
}
