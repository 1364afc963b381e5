//! Ports, address modes and DNS.

use pillion_tests::{World, assert_has, eventually, until};
use serde_json::{Value, json};
use tokio::net::UdpSocket;

use super::site::{Site, is_lacking, output};
use super::{fetch, mapped, server, task};

/// Where Consul says that the service is, once it answers there with `words` and its checks pass.
async fn advertised(world: &World, name: &str, words: &str) -> String {
    eventually(name, async || {
        let service = &world.consul.get(&format!("health/service/{name}?passing")).await[0]["Service"];
        let address = format!("{}:{}", service["Address"].as_str().ok_or("it is not passing")?, service["Port"]);
        fetch(&address).await.and_then(|page| if page == words { Ok(address) } else { Err(page) })
    })
    .await
}

fn checked(name: &str, port: &str, mode: &str, check_mode: Option<&str>) -> Value {
    let check = json!({"type": "http", "path": "/", "interval": "1s", "timeout": "1s", "address_mode": check_mode});
    json!({"name": name, "port": port, "address_mode": mode, "checks": [check]})
}

/// Another machine, on a link to this one.
struct Neighbour(String);

impl Drop for Neighbour {
    fn drop(&mut self) {
        output(&format!("ip link delete {}", self.0));
        output(&format!("ip netns delete {}", self.0));
    }
}

#[tokio::test]
async fn in_a_bridge_network_each_address_answers_from_where_it_should() {
    if is_lacking() {
        return;
    }
    let world = World::with_consul().await;
    let site = Site::new(&world, "n1").await;
    let _services = site.start(&world).await;
    let spec = json!({
        "network": {"mode": "bridge", "ports": {"web": {"static": 24001, "to": 9999}, "side-door": {"host_network": "lan"}}},
        "services": [checked("inside", "web", "alloc", None), checked("auto", "web", "auto", Some("alloc")), checked("lan", "side-door", "host", None)],
        "tasks": [server("boxed", "docker", "web"), server("bare", "exec", "side_door"), task("env", "exec", "env | sort; wget -q -O - http://127.0.0.1:9999; exec sleep 1h")],
    });
    let status = world.bus.apply_until("workload.n1.shop", &spec, "ready").await;
    let (own, id) = (status["result"]["address"].as_str().unwrap(), status["result"]["id"].as_str().unwrap());
    let on_host = format!("{}:24001", site.address(1));
    assert_eq!(advertised(&world, "inside", "boxed").await, format!("{own}:9999"));
    assert_eq!(advertised(&world, "auto", "boxed").await, on_host);
    assert_eq!(advertised(&world, "lan", "bare").await, mapped(&status, "side-door"));
    assert!(mapped(&status, "side-door").starts_with(&format!("{}:", site.address(2))));
    assert!(fetch(&format!("{}:24001", site.address(2))).await.is_err(), "it is mapped on another network too");
    let checks = world.consul.get("agent/checks").await;
    assert_has(&checks[format!("_pillion-{id}-inside.0")]["Output"], &format!("http://{on_host}/"));
    assert_has(&checks[format!("_pillion-{id}-auto.0")]["Output"], &format!("http://{own}:9999/"));
    let env = site.logs(&world, "shop", "env").await.exits(0).out;
    for line in [
        "NOMAD_PORT_web=9999",
        "NOMAD_HOST_PORT_web=24001",
        &format!("NOMAD_ADDR_web={on_host}"),
        &format!("NOMAD_IP_side_door={}", site.address(2)),
    ] {
        assert_has(&env, &format!("{line}\n"));
    }

    // From another machine, the mapped port answers.
    let neighbour = Neighbour(format!("{}n", site.bridge));
    let (name, [near, far]) = (&neighbour.0, [5, 6].map(|last| site.address(last)));
    for line in [
        format!("netns add {name}"),
        format!("link add {name} up type veth peer name eth0 netns {name}"),
        format!("address add {near}/30 dev {name}"),
        format!("-n {name} address add {far}/30 dev eth0"),
        format!("-n {name} link set eth0 up"),
        format!("-n {name} route add default via {near}"),
    ] {
        output(&format!("ip {line}"));
    }
    let wget =
        format!("timeout 5 ip netns exec {name} {} wget -q -O - http://{on_host}/", super::images::busybox().display());
    until("the neighbour's request", async || output(&wget) == "boxed\n").await;

    let rival = json!({"network": {"ports": {"web": {"static": 24001}}}, "tasks": [task("idle", "exec", "sleep 1h")]});
    assert_has(
        &world.bus.apply_until("workload.n1.rival", &rival, "Conflict").await["message"],
        "in use by the workload `shop`",
    );
    world.bus.delete_and_wait("workload.n1.shop").await;
    world.bus.status_where("workload.n1.rival", |status| status["state"] == "ready").await;
    world.bus.delete_and_wait("workload.n1.rival").await;
    assert_eq!(site.leftovers(&world, id).await, [""; 0]);
}

#[tokio::test]
async fn docker_maps_only_the_listed_ports_and_a_cni_network_gives_its_own_address() {
    if is_lacking() {
        return;
    }
    let world = World::with_consul().await;
    let site = Site::new(&world, "n1").await;
    let _services = site.start(&world).await;
    let mut boxed =
        task("boxed", "docker", "echo boxed > /local/index.html; httpd -h /local -p 81; exec httpd -f -h /local -p 80");
    boxed["config"]["ports"] = json!(["web"]);
    boxed["services"] = json!([checked("driver", "web", "driver", Some("driver"))]);
    let spec = json!({
        "network": {"ports": {"web": {"to": 80}, "unlisted": {"to": 81}, "plain": {"to": 82}}},
        "services": [checked("host", "web", "host", None), checked("plain", "plain", "auto", None)],
        "tasks": [boxed, task("bare", "exec", "echo bare > /local/index.html; exec httpd -f -h /local -p ${NOMAD_IP_plain}:${NOMAD_PORT_plain}")],
    });
    let status = world.bus.apply_until("workload.n1.shop", &spec, "ready").await;
    let container = format!("pillion-{}-boxed", status["result"]["id"].as_str().unwrap());
    let of_docker =
        output(&format!("docker inspect --format {{{{.NetworkSettings.Networks.bridge.IPAddress}}}} {container}"));
    assert_eq!(advertised(&world, "driver", "boxed").await, format!("{}:80", of_docker.trim()));
    assert_eq!(advertised(&world, "host", "boxed").await, mapped(&status, "web"));
    assert_eq!(advertised(&world, "plain", "bare").await, mapped(&status, "plain"));
    assert!(fetch(&mapped(&status, "unlisted")).await.is_err());
    assert_has(output(&format!("docker port {container}")), &format!("80/udp -> {}", mapped(&status, "web")));
    world.bus.delete_and_wait("workload.n1.shop").await;

    let spec = json!({"network": {"mode": "cni/lab", "ports": {"web": {"to": 9999}}}, "services": [checked("lab", "web", "alloc", Some("alloc"))], "tasks": [server("bare", "exec", "web")]});
    assert_has(&world.bus.apply_until("workload.n1.lab", &spec, "NetworkError").await["message"], "has the name `lab`");
    let range = json!({"subnet": format!("{}/27", site.address(64)), "rangeStart": site.address(71)});
    let ipam = json!({"type": "host-local", "dataDir": site.state.join("workload/addresses"), "ranges": [[range]]});
    std::fs::create_dir(world.path("cni")).unwrap();
    world.write(
        "cni/10-lab.conflist",
        json!({"cniVersion": "1.0.0", "name": "lab", "plugins": [{"type": "ptp", "ipam": ipam}]}).to_string(),
    );
    let status = world.bus.status_where("workload.n1.lab", |status| status["state"] == "ready").await;
    assert_eq!(advertised(&world, "lab", "bare").await, format!("{}:9999", site.address(71)));
    // What was set up can be undone without its file.
    std::fs::remove_dir_all(world.path("cni")).unwrap();
    world.bus.delete_and_wait("workload.n1.lab").await;
    assert_eq!(site.leftovers(&world, status["result"]["id"].as_str().unwrap()).await, [""; 0]);
}

#[tokio::test]
async fn a_cni_file_of_an_old_version_or_none_works_and_a_name_server_keeps_its_scope() {
    if is_lacking() {
        return;
    }
    let world = World::with_consul().await;
    let site = Site::new(&world, "n1").await;
    world.write("resolv.conf", "nameserver fe80::1%eth0\n");
    let _services = site.start(&world).await;
    let tasks = json!([task("app", "exec", "cat /etc/resolv.conf; exec sleep 1h")]);
    world.bus.apply_until("workload.n1.host", &json!({"tasks": tasks}), "ready").await;
    site.until_it_says(&world, "host", "app", "nameserver fe80::1%eth0").await;
    world.bus.delete_and_wait("workload.n1.host").await;

    std::fs::create_dir(world.path("cni")).unwrap();
    for (name, version) in [("old", Some("0.2.0")), ("bare", None)] {
        let (subnet, addresses) = (format!("{}/27", site.address(64)), site.state.join("workload/addresses"));
        let ipam =
            json!({"type": "host-local", "dataDir": addresses, "subnet": subnet, "rangeStart": site.address(71)});
        let mut file = json!({"name": name, "type": "ptp", "ipam": ipam, "dns": {"nameservers": ["fe80::2%eth0"]}});
        if let Some(version) = version {
            file["cniVersion"] = version.into();
        }
        world.write(&format!("cni/{name}.conf"), file.to_string());
        let (key, spec) =
            (format!("workload.n1.{name}"), json!({"network": {"mode": format!("cni/{name}")}, "tasks": tasks}));
        let status = world.bus.apply_until(&key, &spec, "ready").await;
        assert_eq!(status["result"]["address"], site.address(71));
        site.until_it_says(&world, name, "app", "nameserver fe80::2%eth0").await;
        world.bus.delete_and_wait(&key).await;
        assert_eq!(site.leftovers(&world, status["result"]["id"].as_str().unwrap()).await, [""; 0]);
    }
}

/// A fake name server, which gives every name the address 192.0.2.`last`.
async fn name_server(address: String, last: u8) {
    let (socket, mut query) = (UdpSocket::bind((address, 53)).await.unwrap(), [0; 512]);
    loop {
        let (length, client) = socket.recv_from(&mut query).await.unwrap();
        let end = 12 + query[12..length].iter().position(|byte| *byte == 0).unwrap() + 5;
        let is_for_ipv4 = query[end - 3] == 1;
        let mut answer =
            [&query[..2], &[0x81, 0x80, 0, 1, 0, is_for_ipv4.into(), 0, 0, 0, 0], &query[12..end]].concat();
        answer.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4, 192, 0, 2, last].into_iter().filter(|_| is_for_ipv4));
        socket.send_to(&answer, client).await.unwrap();
    }
}

#[tokio::test]
async fn names_resolve_behind_a_stub_in_both_networks_and_follow_the_host() {
    if is_lacking() {
        return;
    }
    let world = World::new().await;
    let site = Site::new(&world, "n1").await;
    let stubs = [53, 54].map(|last| site.address(last).replacen("10.", "127.", 1));
    let _servers = tokio::task::JoinSet::from_iter(
        [(stubs[0].clone(), 53), (stubs[1].clone(), 54), (site.address(1), 1), (site.address(2), 2)]
            .map(|(address, last)| name_server(address, last)),
    );
    // As systemd-resolved has it.
    std::os::unix::fs::symlink(world.path("stub.conf"), world.path("resolv.conf")).unwrap();
    let set_host = |stub: &str, upstream: u8| {
        world.write("stub.conf", format!("nameserver {stub}\nsearch corp.test\n"));
        world.write("upstream.conf", format!("nameserver {}\n", site.address(upstream)));
    };
    set_host(&stubs[0], 1);
    let _services = site.start(&world).await;
    let asker = task(
        "asker",
        "exec",
        "echo >> /local/starts; while sleep 0.2; do /usr/bin/getent ahostsv4 db | grep STREAM | tr -s ' '; done",
    );
    for (name, network, answer) in [
        ("host", json!({}), 53),
        ("bridged", json!({"mode": "bridge"}), 1),
        ("own", json!({"mode": "bridge", "dns": {"servers": [site.address(1)], "searches": ["own.test"]}}), 1),
    ] {
        world
            .bus
            .apply_until(&format!("workload.n1.{name}"), &json!({"network": network, "tasks": [asker]}), "ready")
            .await;
        site.until_it_says(
            &world,
            name,
            "asker",
            &format!("192.0.2.{answer} STREAM db.{}.test", if name == "own" { "own" } else { "corp" }),
        )
        .await;
    }
    set_host(&stubs[1], 2);
    for (name, answer) in [("host", "192.0.2.54 "), ("bridged", "192.0.2.2 "), ("own", "192.0.2.1 ")] {
        site.until_it_says(&world, name, "asker", answer).await;
        let key = format!("workload.n1.{name}");
        assert_eq!(std::fs::read(site.local(name, "asker", "starts")).unwrap(), b"\n", "it was restarted");
        world.bus.delete_and_wait(&key).await;
    }
}
