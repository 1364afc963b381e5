//! Finding Envoy in images of every shape, and getting into private registries, through `pillion image check`.

mod registries;

use std::process::Command;

use pillion_tests::images::{Image, Layer, elf, gzip};
use pillion_tests::{Authority, FakeHttp, Registry, World, assert_has, pillion, run};
use serde_json::{Value, json};
use tar::EntryType::{GNULongName, Link, Regular, Symlink};

const ENVOY: &str = "usr/local/bin/envoy";

fn check_command(world: &World, name: &str, platform: &str) -> Command {
    let mut command = pillion();
    command
        .args(["image", "check", name, "--platform", platform, "-o", "json"])
        .env("DOCKER_CONFIG", world.directory());
    command
}

/// `<verdict> <message>`.
async fn verdict(command: Command) -> String {
    let ended = run(command, b"").await;
    let answer = &ended.json()[0];
    assert_eq!(ended.code, Some((answer["verdict"] != "good").into()));
    format!("{} {}", answer["verdict"].as_str().unwrap(), answer["message"].as_str().unwrap_or_default())
}

async fn check(world: &World, registry: &Registry, name: &str, platform: &str) -> String {
    let mut command = check_command(world, &format!("{}/{name}", registry.host()), platform);
    command.args(["--plain-http", registry.host()]);
    verdict(command).await
}

/// Pushes each arm64 image with no index, and checks it. A case gives its verdict and some of its message.
async fn cases(cases: Vec<(&str, Image, &str, &str)>) {
    let world = World::new().await;
    let registry = Registry::start(&world).await;
    for (name, image, wanted, words) in cases {
        registry.push_image(&format!("e:{name}"), &image).await;
        let said = check(&world, &registry, &format!("e:{name}"), "linux/arm64").await;
        assert!(said.starts_with(wanted) && said.contains(words), "{name}: {said}");
    }
}

fn layer() -> Layer {
    Layer::default()
}

fn good() -> Layer {
    layer().file(ENVOY, elf("arm64"))
}

fn bad() -> Layer {
    layer().file(ENVOY, elf("amd64"))
}

fn image<const N: usize>(layers: [Layer; N]) -> Image {
    Image::of("linux/arm64", layers.map(Layer::gzip))
}

fn zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

#[tokio::test]
async fn every_compression_is_read() {
    let one = |bytes: Vec<u8>| Image::of("linux/arm64", [bytes]);
    let in_two = |pack: fn(&[u8]) -> Vec<u8>, tar: Vec<u8>| one([pack(&tar[..300]), pack(&tar[300..])].concat());
    cases(vec![
        ("plain", one(good().plain()), "good", ""),
        ("plain-bad", one(bad().plain()), "bad", "amd64"),
        ("zstd", one(zstd(&good().plain())), "good", ""),
        ("zstd-frames", in_two(zstd, bad().plain()), "bad", "amd64"),
        ("gzip-members", in_two(gzip, good().plain()), "good", ""),
        ("no-tar", one(gzip(&[7; 2000])), "unknown", "cannot be read"),
    ])
    .await;
}

#[tokio::test]
async fn upper_layers_hide_lower_ones() {
    let absent = "no `envoy`";
    cases(vec![
        ("mended", image([bad(), good()]), "good", ""),
        ("spoilt", image([good(), bad(), layer().file("etc/x", "")]), "bad", "amd64"),
        ("whiteout", image([good(), layer().file("usr/local/bin/.wh.envoy", "")]), "bad", absent),
        ("whiteout-above", image([good(), layer().file("usr/.wh.local", "")]), "bad", absent),
        ("opaque", image([good(), layer().file("usr/local/.wh..wh..opq", "")]), "bad", absent),
        (
            "own-layer",
            image([bad(), good().file("usr/local/bin/.wh.envoy", "").file("usr/.wh..wh..opq", "")]),
            "good",
            "",
        ),
        (
            "file-over-directory",
            image([good(), layer().file("usr/local", ""), layer().file("usr/local/bin/x", "")]),
            "bad",
            absent,
        ),
        ("earlier-on-path", image([bad(), layer().file("usr/bin/envoy", elf("arm64"))]), "bad", "/usr/local/bin/envoy"),
        ("whiteout-directories", image([good().file(&format!("{}x", ".wh.a/".repeat(60)), "")]), "good", ""),
    ])
    .await;
}

#[tokio::test]
async fn links_are_followed_inside_the_image() {
    let long = format!("opt/{}/envoy-1", "d".repeat(200));
    cases(vec![
        (
            "absolute",
            image([layer().file(&long, elf("amd64")), layer().link(Symlink, ENVOY, &format!("/{long}"))]),
            "bad",
            "/opt/ddd",
        ),
        (
            "target-above",
            image([layer().link(Symlink, ENVOY, "../../../../../e"), layer().file("e", elf("arm64"))]),
            "good",
            "",
        ),
        (
            "directory",
            image([layer().file("opt/b/envoy", elf("amd64")).link(Symlink, "usr/local/bin", "../../opt/b")]),
            "bad",
            "/opt/b/envoy",
        ),
        ("hard", image([layer().file("opt/e", elf("amd64")).link(Link, ENVOY, "./opt/e")]), "bad", "amd64"),
        ("circle", image([layer().link(Symlink, ENVOY, "envoy")]), "bad", "no `envoy`"),
        ("host", image([layer().link(Symlink, ENVOY, "/bin/sh")]), "bad", "no `envoy`"),
    ])
    .await;
}

#[tokio::test]
async fn what_starts_envoy_is_checked_too() {
    let with = |config: Value, image: Image| Image { config, ..image };
    let scripted = json!({"Entrypoint": ["/entry.sh"], "Cmd": ["envoy"]});
    let su_exec = || layer().file("sbin/su-exec", elf("amd64"));
    cases(vec![
        (
            "su-exec",
            with(scripted.clone(), image([su_exec(), good().file("entry.sh", "#!/bin/sh\nsu-exec envoy $@")])),
            "bad",
            "/sbin/su-exec",
        ),
        ("script", with(scripted.clone(), image([good().file("entry.sh", "#!/bin/sh\nexec $@")])), "good", ""),
        ("no-script", with(scripted, image([good()])), "bad", "entry point /entry.sh"),
        (
            "init",
            with(
                json!({"Entrypoint": ["./init", "--", "envoy"], "WorkingDir": "/a"}),
                image([good().file("a/init", elf("amd64"))]),
            ),
            "bad",
            "/a/init",
        ),
        (
            "path",
            with(json!({"Cmd": ["envoy"], "Env": ["PATH=/opt"]}), image([good().file("opt/envoy", elf("amd64"))])),
            "bad",
            "/opt/envoy",
        ),
        (
            "renamed",
            with(json!({"Entrypoint": ["/envoy-static"]}), image([layer().file("envoy-static", elf("arm64"))])),
            "good",
            "",
        ),
        (
            "launcher",
            with(
                json!({"Entrypoint": ["/envoy-launcher"], "Cmd": ["envoy"]}),
                image([bad().file("envoy-launcher", elf("arm64"))]),
            ),
            "bad",
            ENVOY,
        ),
        (
            "derived",
            with(json!({"Cmd": ["/mine"]}), image([su_exec(), good().file("mine", "#!/bin/sh\n/entry.sh")])),
            "bad",
            "/sbin/su-exec",
        ),
        ("unused", image([good().file("sbin/su-exec", elf("amd64"))]), "good", ""),
        (
            "shell-form",
            with(
                json!({"Cmd": ["/sh", "-c", "/opt/envoy -c x"]}),
                image([layer().file("sh", elf("arm64")).file("opt/envoy", elf("arm64"))]),
            ),
            "good",
            "",
        ),
        (
            "hidden",
            with(json!({"Cmd": ["/mine"]}), image([layer().file("mine", "#!/bin/sh\nexec $E")])),
            "unknown",
            "does not say where Envoy is",
        ),
        (
            "tangled",
            with(
                json!({"Cmd": ["envoy"], "Env": [format!("PATH={}", "/l:".repeat(20_000))]}),
                image([good().link(Symlink, "l", &"l/".repeat(2000))]),
            ),
            "unknown",
            "too many steps",
        ),
        ("wrapper", image([layer().file(ENVOY, "#!/bin/sh\n")]), "unknown", "not an ELF program"),
        ("other-label", Image::of("linux/s390x", [good().gzip()]), "bad", "linux/s390x, not linux/arm64"),
    ])
    .await;
}

#[tokio::test]
async fn a_layer_that_inflates_past_the_limit_is_unknown() {
    // Each claims 3 GiB and really holds it, in a few hundred kilobytes.
    let bomb = |kind| {
        let mut header = Layer::header(kind, 3 << 30);
        header.set_path("x").unwrap();
        header.set_cksum();
        Image::of(
            "linux/arm64",
            [good().gzip(), [zstd(header.as_bytes()), zstd(&vec![b'a'; 1 << 20]).repeat(3072)].concat()],
        )
    };
    cases(vec![
        ("file", bomb(Regular), "unknown", "limit of 2 GiB"),
        ("name", bomb(GNULongName), "unknown", "1 MiB for one entry"),
    ])
    .await;
}

#[tokio::test]
async fn a_layer_whose_digest_is_wrong_is_unknown_whatever_it_holds() {
    let world = World::new().await;
    let registry = Registry::start(&world).await;
    registry.push_image("e:1", &Image::of("linux/arm64", [good().plain()])).await;
    registry.corrupt(&good().plain(), &bad().plain());
    let said = check(&world, &registry, "e:1", "linux/arm64").await;
    assert!(said.starts_with("unknown") && said.ends_with("its digest is wrong"), "{said}");
}

#[tokio::test]
async fn the_platform_is_chosen_from_an_index_as_an_engine_would() {
    let world = World::new().await;
    let mut registry = Registry::start(&world).await;
    let holding = |platform, architecture| Image::of(platform, [layer().file(ENVOY, elf(architecture)).gzip()]);
    // The arm/v6 image is broken, so a verdict tells which entry was taken.
    let images = [
        holding("unknown/unknown", "amd64"),
        holding("linux/arm/v6", "amd64"),
        holding("linux/arm/v7", "arm"),
        holding("linux/arm64/v8", "arm64"),
    ];
    let mut entries = Vec::new();
    for image in &images {
        entries.push(registry.push_image("e", image).await);
    }
    let inner = registry.push_index("e:oci", &entries).await;
    registry.push_index("e:nested", &[inner]).await;
    let mut unlabelled = entries[1..].to_vec();
    unlabelled.iter_mut().for_each(|entry| drop(entry.as_object_mut().unwrap().remove("platform")));
    registry.push_index("e:unlabelled", &unlabelled).await;
    assert_eq!(check(&world, &registry, "e:unlabelled", "linux/arm64").await, "good ");
    registry.docker_types = true;
    registry.push("e:docker", &images).await;

    for name in ["e:oci", "e:docker", "e:nested"] {
        for platform in ["linux/arm/v7", "linux/arm", "linux/arm64"] {
            assert_eq!(check(&world, &registry, name, platform).await, "good ");
        }
        assert_has(check(&world, &registry, name, "linux/arm/v6").await, "envoy is built for amd64");
        assert_has(
            check(&world, &registry, name, "linux/arm/v5").await,
            "built for linux/arm/v6, linux/arm/v7, linux/arm64/v8, not linux/arm/v5",
        );
    }
}

/// `ops` with the password `open:sesame`.
const LOGIN: &str = "b3BzOm9wZW46c2VzYW1l";
/// This `htpasswd` file lets that login in.
const USERS: &str = "ops:$2b$04$oK8KuoHdNnqid8NLmPgHg.Z8spNT3hIHOiRN6zDpQGG6n6zt5JVPW\n";

fn docker_config(world: &World, config: &Value) {
    std::fs::write(world.path("config.json"), config.to_string()).unwrap();
}

#[tokio::test]
async fn a_registry_with_a_private_ca_and_a_password() {
    let world = World::new().await;
    Registry::start(&world).await.push_image("proxy/team/e:1", &image([good()])).await;
    Authority::new(&world.path("ca.pem")).issue(&world.path("leaf"), "127.0.0.1", 2100);
    std::fs::write(world.path("users"), USERS).unwrap();
    let tls = json!({"certificate": world.path("leaf.pem"), "key": world.path("leaf.key")});
    let private = Registry::start_with(
        &world,
        json!({"http": {"tls": tls}, "auth": {"htpasswd": {"realm": "r", "path": world.path("users")}}}),
    )
    .await;
    let check = async |trusting: bool| {
        let mut command = check_command(&world, "hub.test/team/e:1", "linux/arm64");
        command.arg(format!("--mirror=hub.test={}/proxy", private.host())).env("PATH", world.directory());
        command.envs(trusting.then(|| ("PILLION_REGISTRY_CA", world.path("ca.pem"))));
        verdict(command).await
    };
    assert_has(check(false).await, "unknown CA; set --registry-ca");
    assert_has(check(true).await, "refuses access to proxy/team/e");

    docker_config(&world, &json!({"auths": {private.host(): {"username": "ops", "password": "wrong-word"}}}));
    let refused = check(true).await;
    assert!(refused.starts_with("unknown") && !refused.contains("wrong-word"), "{refused}");
    docker_config(
        &world,
        &json!({"auths": {
        private.host(): {}, format!("{}/other", private.host()): {"auth": "eDo="}, format!("https://{}/v2/", private.host()): {"auth": LOGIN}}}),
    );
    assert_eq!(check(true).await, "good ");

    docker_config(&world, &json!({"credsStore": "absent", "credHelpers": {private.host(): "fake"}}));
    assert_has(check(true).await, "docker-credential-fake cannot be run");
    let helper = format!(
        r#"read -r host; [ "$1 $host" = "get {}" ] && echo '{{"Username":"ops","Secret":"open:sesame"}}'"#,
        private.host()
    );
    pillion_tests::fake_program(&world.path("docker-credential-fake"), &helper).await;
    assert_eq!(check(true).await, "good ");
}

#[tokio::test]
async fn a_bearer_token_is_fetched_once_and_never_follows_a_redirect() {
    let world = World::new().await;
    let store = Registry::start(&world).await;
    store.push_image("e:1", &image([good()])).await;
    // A fake token service and front door, which sends every request on to the real registry, as to a CDN.
    let behind = store.host().to_owned();
    let front = FakeHttp::start(move |request, own| match request.split(' ').nth(1).unwrap() {
        path if path.starts_with("/moved") => {
            (307, format!("location: {}", path.replace("moved", "token")), String::new())
        }
        path if path.starts_with("/token") => {
            let known = request.contains(&format!("Basic {LOGIN}")) || request.contains("refresh_token=re%2Bfresh");
            let token =
                if known && request.contains("scope=repository%3Ae%3Apull&service=hub") { "golden" } else { "useless" };
            (200, String::new(), json!({"access_token": token}).to_string())
        }
        path if request.contains("Bearer golden") => (307, format!("location: http://{behind}{path}"), String::new()),
        _ => (401, format!(r#"www-authenticate: Bearer realm="http://{own}/moved",service="hub""#), String::new()),
    })
    .await;
    let logins = [
        (json!({}), "unknown"),
        (json!({"auth": LOGIN}), "good"),
        (json!({"auth": "eDo=", "identitytoken": "re+fresh"}), "good"),
    ];
    for (runs, (login, wanted)) in (1..).zip(logins) {
        docker_config(&world, &json!({"auths": {&front.address: login}}));
        let mut command = check_command(&world, &format!("{}/e:1", front.address), "linux/arm64");
        command.args(["--plain-http", &front.address]);
        let said = verdict(command).await;
        assert!(said.starts_with(wanted), "{said}");
        assert_eq!(front.requests().iter().filter(|request| request.contains(" /token")).count(), runs);
    }
    assert_eq!((store.downloads(&good().gzip()), store.proxy.count("uthorization")), (2, 0));
}
