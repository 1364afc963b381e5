//! `pillion dev`, and how it gets its programs.

use std::fs;
use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use pillion_local::provision::{CONSUL, ENVOY, NATS};
use pillion_local::{Port, Process, Scratch, Signal};
use pillion_tests::{assert_has, eventually, fake_program, pillion, program, run, skip_unless, until};
use serde_json::Value;

use crate::repository;

/// `pillion dev`, with its temporary files in `scratch`.
pub(crate) fn dev(scratch: &Scratch) -> Command {
    let mut command = pillion();
    command
        .arg("dev")
        .env("TMPDIR", scratch.path())
        .env("PILLION_NATS_SERVER", program(&NATS))
        .env("PILLION_CONSUL", program(&CONSUL))
        .env("PILLION_ENVOY", program(&ENVOY));
    command
}

/// The processes and mounts that mention the directory.
pub(crate) fn left_behind(scratch: &Scratch) -> Vec<String> {
    let directory = scratch.path().to_str().unwrap();
    let processes = fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| {
        let read = |name| fs::read(entry.path().join(name)).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        read("environ").ok()?.contains(directory).then(|| read("cmdline").unwrap_or_default())
    });
    let mounts = pillion_sys::mounts::under(scratch.path()).unwrap();
    processes.chain(mounts.iter().map(|point| point.display().to_string())).collect()
}

#[tokio::test]
async fn the_quickstart_comes_to_ready_and_leaves_nothing() {
    let scratch = Scratch::new("pillion-").unwrap();
    let mut command = dev(&scratch);
    // The user's own settings must not lead the services astray.
    command
        .arg(repository("examples/quickstart"))
        .arg("--once")
        .env("CONSUL_HTTP_SSL", "true")
        .env("PILLION_HTTP", "nonsense");
    let out = run(command, b"").await.exits(0).out;
    for kind in ["image", "proxy", "ingress", "volume", "claim"] {
        assert!(out.lines().any(|line| line.starts_with(kind) && line.contains(" ready ")), "{out}");
    }
    assert_has(&out, "export NATS_URL=nats://127.0.0.1:");
    assert_eq!((left_behind(&scratch), fs::read_dir(scratch.path()).unwrap().count()), (vec![], 0));
}

#[tokio::test]
async fn it_runs_until_ctrl_c_and_even_sigkill_leaves_no_process_or_mount() {
    for signal in [Signal::INT, Signal::KILL] {
        let scratch = Scratch::new("pillion-").unwrap();
        let mut command = dev(&scratch);
        command.arg(repository("examples/quickstart"));
        let mut running = Process::start("dev", command, scratch.path()).unwrap();
        eventually("the quickstart", async || {
            Some(running.log()).filter(|log| !log.contains("Ctrl-C")).map_or(Ok(()), Err)
        })
        .await;
        let log = running.log();
        let mut get = pillion();
        get.arg("get").env("NATS_URL", log.lines().find_map(|line| line.strip_prefix("export NATS_URL=")).unwrap());
        assert_eq!(run(get, b"").await.exits(0).out.matches(" ready ").count(), 6);
        assert!(left_behind(&scratch).len() >= 9);

        running.signal(signal);
        until("it to end", async || running.exit_status().is_some()).await;
        if signal == Signal::INT {
            assert_eq!((running.exit_status().unwrap().code(), left_behind(&scratch)), (Some(0), vec![]));
        }
        eventually("everything to go", async || {
            Some(left_behind(&scratch)).filter(|left| !left.is_empty()).map_or(Ok(()), Err)
        })
        .await;
    }
}

#[tokio::test]
async fn the_first_request_gets_through_and_is_stopped_with_no_root_and_no_docker() {
    if skip_unless(rustix::process::geteuid().is_root(), "root, to become another user in a network of its own") {
        return;
    }
    let scratch = Scratch::new("pillion-").unwrap();
    let [nats, consul, envoy] = [NATS, CONSUL, ENVOY].map(|server| program(&server));
    let originals = [pillion().get_program().into(), nats, consul, envoy, repository("examples/first-request")];
    copy_for_anyone(&scratch, originals.iter().zip(["pillion", "nats-server", "consul", "envoy", "example"]));
    // The example's ports are fixed.
    let script =
        "ip link set lo up && exec setpriv --reuid 65534 --regid 65534 --clear-groups pillion dev -- example/demo";
    let mut command = Command::new("unshare");
    command.args(["--net", "sh", "-c", script]).current_dir(scratch.path()).env_clear().env("TMPDIR", scratch.path());
    command.env("PATH", format!("{}:/usr/bin:/bin:/usr/sbin:/sbin", scratch.path().display()));
    let out = run(command, b"").await.exits(0).out;
    assert!(out.contains("\nsoup\n") && out.ends_with("The request is refused\n"), "{out}");
    assert_eq!(left_behind(&scratch), [""; 0]);
}

/// The addresses at which a process takes TCP connections or UDP datagrams, in the hexadecimal of `/proc`.
fn listening_addresses(process: &Path) -> Vec<String> {
    let descriptors = fs::read_dir(process.join("fd")).unwrap().flatten();
    let open: Vec<_> = descriptors.filter_map(|entry| fs::read_link(entry.path()).ok()).collect();
    let mut addresses = Vec::new();
    for (table, listening) in [("tcp", "0A"), ("tcp6", "0A"), ("udp", "07"), ("udp6", "07")] {
        for line in fs::read_to_string(process.join("net").join(table)).unwrap_or_default().lines().skip(1) {
            let columns: Vec<_> = line.split_whitespace().collect();
            let (address, state, inode) = (columns[1], columns[3], columns[9]);
            if state == listening && open.contains(&format!("socket:[{inode}]").into()) {
                addresses.push(address.to_owned());
            }
        }
    }
    addresses
}

#[tokio::test]
async fn its_consul_listens_only_on_reserved_loopback_ports() {
    let scratch = Scratch::new("pillion-").unwrap();
    let (consul, id_file) = (scratch.path().join("consul"), scratch.path().join("pid"));
    // This is the real Consul, behind a script that notes its process id.
    let script = format!(r#"echo $$ > '{}'; exec '{}' "$@""#, id_file.display(), program(&CONSUL).display());
    fake_program(&consul, &script).await;
    let mut command = dev(&scratch);
    command.env("PILLION_CONSUL", consul);
    let mut running = Process::start("dev", command, scratch.path()).unwrap();
    until("it to be up", async || running.log().contains("Ctrl-C")).await;

    let addresses = listening_addresses(&Path::new("/proc").join(fs::read_to_string(id_file).unwrap().trim()));
    assert!(!addresses.is_empty());
    let loopback = format!("{:08X}", u32::from_ne_bytes(Ipv4Addr::LOCALHOST.octets()));
    for address in addresses {
        let (ip, port) = address.split_once(':').unwrap();
        let port = u16::from_str_radix(port, 16).unwrap();
        assert!(ip == loopback && Port::RANGE.contains(&port), "Consul listens on port {port} of {ip}");
    }
    running.stop().await;
}

#[tokio::test]
async fn it_turns_off_the_fixed_grpc_tls_port_of_a_consul_that_has_one() {
    for (version, grpc_tls) in [("1.13.9", None), ("1.14.0", Some(-1)), ("1.16.4", Some(-1)), ("2.0.0", Some(-1))] {
        let scratch = Scratch::new("pillion-").unwrap();
        let (consul, copy) = (scratch.path().join("fake-consul"), scratch.path().join("config.json"));
        // This fake Consul claims a version, keeps the configuration that it is given, and fails.
        let script = format!(
            r#"[ "$1" = --version ] && {{ echo Consul v{version}; exit; }}
            while [ "$1" != -config-file ]; do shift; done
            cp "$2" '{}'; exit 1"#,
            copy.display()
        );
        fake_program(&consul, &script).await;
        let mut command = dev(&scratch);
        command.arg("--once").env("PILLION_CONSUL", consul);
        run(command, b"").await.exits(1);

        let config: Value = serde_json::from_slice(&fs::read(copy).unwrap()).unwrap();
        assert_eq!(config["ports"].get("grpc_tls"), grpc_tls.map(Value::from).as_ref(), "{version}");
        for name in ["http", "grpc", "dns", "serf_lan", "serf_wan", "server"] {
            let port = &config["ports"][name];
            let is_reserved = port.as_u64().is_some_and(|port| Port::RANGE.contains(&port.try_into().unwrap()));
            assert!(*port == -1 || is_reserved, "{version} has its {name} port at {port}");
        }
    }
}

#[tokio::test]
async fn once_fails_when_a_resource_stalls() {
    let scratch = Scratch::new("pillion-").unwrap();
    let mut command = dev(&scratch);
    command.args(["-", "--once"]);
    let ended = run(command, b"{kind: proxy, scope: dev, name: a, spec: {proxy_id: p, token: absent}}").await.exits(1);
    assert_has(ended.out, "SecretMissing");
    assert_eq!(left_behind(&scratch), [""; 0]);
}

/// The originals may be in directories that only root can enter. `cp` does the writing, since a descriptor of ours
/// could leak into another test's child and keep the program from being run.
fn copy_for_anyone<'a>(scratch: &Scratch, originals: impl Iterator<Item = (&'a PathBuf, &'a str)>) {
    fs::set_permissions(scratch.path(), fs::Permissions::from_mode(0o777)).unwrap();
    for (original, name) in originals {
        assert!(Command::new("cp").arg("-RL").arg(original).arg(scratch.path().join(name)).status().unwrap().success());
    }
}

#[tokio::test]
async fn it_works_without_root() {
    if skip_unless(rustix::process::geteuid().is_root(), "root, to become another user") {
        return;
    }
    let scratch = Scratch::new("pillion-").unwrap();
    let originals =
        [pillion().get_program().into(), program(&NATS), program(&CONSUL), repository("examples/quickstart")];
    copy_for_anyone(&scratch, originals.iter().zip(["pillion", "nats-server", "consul", "quickstart"]));
    let dev = async |flag: &str| {
        let mut command = Command::new(scratch.path().join("pillion"));
        command.args(["dev", "quickstart", flag]).current_dir(scratch.path()).uid(65534).gid(65534);
        command.env_clear().env("PATH", scratch.path()).env("TMPDIR", scratch.path());
        run(command, b"").await
    };
    assert_eq!(dev("--once").await.exits(0).out.matches(" ready ").count(), 5);
    assert_has(dev("--driver=docker").await.exits(2).err, "--driver needs root");
    assert_eq!(left_behind(&scratch), [""; 0]);
}

/// `pillion dev --once` on a machine whose only programs are those in `<scratch>/bin`, and Consul.
fn on_a_bare_machine(scratch: &Scratch) -> Command {
    let mut command = dev(scratch);
    command.arg("--once").env_remove("PILLION_NATS_SERVER");
    command.env("PATH", scratch.path().join("bin")).env("PILLION_CACHE_DIR", scratch.path().join("cache"));
    command
}

#[tokio::test]
async fn with_no_way_to_get_a_program_it_says_what_to_install() {
    let scratch = Scratch::new("pillion-").unwrap();
    fake_program(&scratch.path().join("bin/nats-server"), "echo nats-server: v2.9.10").await;
    let said = run(on_a_bare_machine(&scratch), b"").await.exits(1).err;
    assert_has(
        &said,
        "cannot get nats-server 2.10.23 or newer. Install it, then put `nats-server` on PATH, or set PILLION_NATS_SERVER",
    );
    assert_has(&said, "nats-server is too old");
    assert_has(&said, "apt-get is not installed");
}

#[tokio::test]
async fn two_runs_at_once_unpack_once_and_a_failed_unpacking_leaves_no_trap() {
    let scratch = Scratch::new("pillion-").unwrap();
    let (here, nats) = (scratch.path().display(), program(&NATS));
    // A fake pip. It fails half-way at first; later it waits to be let through.
    let script = format!(
        r#"case "$*" in *--version) echo Python 3.11.0; exit;; esac
        while [ "$1" != --target ]; do shift; done
        mkdir -p "$2/bin" && echo >> {here}/downloads
        [ -e {here}/online ] || {{ echo half > "$2/bin/nats-server"; echo connection lost >&2; exit 1; }}
        until [ -e {here}/go ]; do sleep 0.05; done
        ln -s '{}' "$2/bin/nats-server""#,
        nats.display()
    );
    fake_program(&scratch.path().join("bin/python3"), &script).await;
    assert_has(run(on_a_bare_machine(&scratch), b"").await.exits(1).err, "connection lost");

    fs::write(scratch.path().join("online"), "").unwrap();
    let mut runs = ["a", "b"].map(|name| Process::start(name, on_a_bare_machine(&scratch), scratch.path()).unwrap());
    let downloading = |run: &Process| run.log().contains("downloading pip's");
    until("one to download", async || runs.iter().any(downloading)).await;
    until("one to wait", async || {
        runs.iter().any(|run| !downloading(run) && run.log().contains("waiting for another process"))
    })
    .await;
    fs::write(scratch.path().join("go"), "").unwrap();
    for run in &mut runs {
        until("it to end", async || run.exit_status().is_some()).await;
        assert!(run.exit_status().unwrap().success(), "{}", run.log());
    }
    assert_eq!(fs::read_to_string(scratch.path().join("downloads")).unwrap(), "\n\n");
}
