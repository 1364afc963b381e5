//! Docker's `config.json` as people have it, and registries that differ from the usual one.

use std::process::Command;

use pillion_tests::{FakeHttp, Registry, World, assert_has};
use serde_json::json;

use super::{LOGIN, check_command, good, image, verdict};

/// Starts a real registry that holds `e:1` and asks for no login.
async fn public() -> (World, Registry) {
    let world = World::new().await;
    let registry = Registry::start(&world).await;
    registry.push_image("e:1", &image([good()])).await;
    (world, registry)
}

/// Starts a real registry that serves the same images, but only with [`LOGIN`].
async fn private(world: &World) -> Registry {
    world.write("users", super::USERS);
    Registry::start_with(world, json!({"auth": {"htpasswd": {"realm": "r", "path": world.path("users")}}})).await
}

type Answer = (u16, String, String);

/// Starts a fake front door, which sends a request on to the real registry unless `answer` has an answer for it.
async fn fake_front(behind: &Registry, answer: impl Fn(&str, &str) -> Option<Answer> + Send + 'static) -> FakeHttp {
    let behind = behind.host().to_owned();
    FakeHttp::start(move |request, own| {
        let location = format!("location: http://{behind}{}", request.split(' ').nth(1).unwrap());
        answer(request, own).unwrap_or((307, location, String::new()))
    })
    .await
}

/// Starts a fake that gives anyone a token and wants it back, as Docker Hub does. `before` precedes its challenge.
async fn fake_hub(behind: &Registry, before: &'static str) -> FakeHttp {
    fake_front(behind, move |request, own| {
        if request.starts_with("GET /token") {
            return Some((200, String::new(), json!({"token": "anyone"}).to_string()));
        }
        let challenge = format!(r#"www-authenticate: {before}Bearer realm="http://{own}/token""#);
        (!request.contains("Bearer anyone")).then_some((401, challenge, String::new()))
    })
    .await
}

/// Checks `e:1`, with only the world's own credential helpers.
fn check_at(world: &World, host: &str) -> Command {
    let mut command = check_command(world, &format!("{host}/e:1"), "linux/arm64");
    command.args(["--plain-http", host]).env("PATH", world.directory());
    command
}

#[tokio::test]
async fn a_config_may_be_empty_or_wrapped_or_named_outright() {
    let (world, _public) = public().await;
    let private = private(&world).await;
    for empty in ["", r#"{"auths": null}"#] {
        world.write("config.json", empty);
        assert_has(verdict(check_at(&world, private.host())).await, "refuses access to e");
    }
    let wrapped = json!({"auths": {private.host(): {"auth": format!("{}\n{}\n", &LOGIN[..8], &LOGIN[8..])}}});
    world.write("nomad-auth.json", wrapped.to_string());
    let mut command = check_at(&world, private.host());
    command.arg("--docker-config").arg(world.path("nomad-auth.json"));
    assert_eq!(verdict(command).await, "good ");

    world.write("config.json", wrapped.to_string());
    assert_eq!(verdict(check_at(&world, private.host())).await, "good ");
    // An empty variable counts as unset.
    std::fs::create_dir(world.path(".docker")).unwrap();
    world.write(".docker/config.json", wrapped.to_string());
    let mut command = check_at(&world, private.host());
    command.env("DOCKER_CONFIG", "").env("HOME", world.directory());
    assert_eq!(verdict(command).await, "good ");

    world.write("config.json", "{\n\"auths\"");
    assert_has(verdict(check_at(&world, private.host())).await, "config.json: it is not JSON (line 2)");
}

#[tokio::test]
async fn bearer_is_chosen_among_other_schemes() {
    let (world, registry) = public().await;
    for before in ["Negotiate, ", "Negotiate YII=, ", "Basic realm=\"r\", ", "Basic realm=\"r\"\nwww-authenticate: "] {
        let hub = fake_hub(&registry, before).await;
        assert_eq!(verdict(check_at(&world, &hub.address)).await, "good ", "{before}");
    }
}

#[tokio::test]
async fn a_helper_that_fails_matters_only_if_the_image_needs_a_login() {
    let (world, registry) = public().await;
    let (hub, private) = (fake_hub(&registry, "").await, private(&world).await);
    pillion_tests::fake_program(&world.path("docker-credential-fake"), "echo 'locked: open:sesame'; exit 3").await;
    for (helper, failure) in [("desktop", "cannot be run"), ("fake", "gave no credentials (exit status: 3)")] {
        world.write("config.json", json!({"credsStore": helper}).to_string());
        assert_eq!(verdict(check_at(&world, &hub.address)).await, "good ");
        let said = verdict(check_at(&world, private.host())).await;
        assert_has(&said, "refuses access to e");
        assert_has(&said, &format!("the credential helper docker-credential-{helper} {failure}"));
        assert!(said.starts_with("unknown") && !said.contains("sesame"), "{said}");

        world.write(
            "config.json",
            json!({"credsStore": helper, "auths": {private.host(): {"auth": LOGIN}}}).to_string(),
        );
        assert_eq!(verdict(check_at(&world, private.host())).await, "good ");
    }
}
