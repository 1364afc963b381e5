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

#[tokio::test]
async fn a_registry_that_refuses_head_is_asked_with_one_get() {
    let (world, registry) = public().await;
    for status in [405, 400, 403, 501] {
        let refuse =
            move |request: &str, _: &str| request.starts_with("HEAD").then(|| (status, String::new(), String::new()));
        let front = fake_front(&registry, refuse).await;
        assert_eq!(verdict(check_at(&world, &front.address)).await, "good ", "{status}");
        assert_eq!(front.requests().iter().filter(|request| request.starts_with("GET /v2/e/manifests/")).count(), 1);
    }
}

#[tokio::test]
async fn a_refusal_is_shown_in_the_registrys_words() {
    let (world, registry) = public().await;
    let private = private(&world).await;
    assert_has(verdict(check_at(&world, private.host())).await, "the registry says: authentication required; check");

    let long = json!({"errors": [{"code": "DENIED", "message": format!("blocked by\npolicy {}", "!".repeat(5000))}]});
    for (status, place, body, words) in [
        (403, "/manifests/", long.to_string(), "refuses access to e; the registry says: blocked by policy !!!"),
        (503, "/manifests/", "down for repairs".into(), "Service Unavailable; the registry says: down for repairs"),
        (429, "/blobs/", json!({"message": "quota spent"}).to_string(), "requests; the registry says: quota spent"),
    ] {
        let refuse =
            move |request: &str, _: &str| request.contains(place).then(|| (status, String::new(), body.clone()));
        let front = fake_front(&registry, refuse).await;
        let said = verdict(check_at(&world, &front.address)).await;
        assert_has(&said, words);
        assert!(said.starts_with("unknown") && said.matches('!').count() < 160, "{said}");
    }
}

#[tokio::test]
async fn a_refusal_that_repeats_a_secret_is_shown_without_it() {
    let world = World::new().await;
    // The token service, the registry or the place that it redirects to refuses, and repeats all that is known by then.
    let known = [LOGIN, "open:sesame", "golden-ticket", "sig=wax-seal"];
    for (refuser, count) in [("/token", 2), ("/v2/", 3), ("/signed", 4)] {
        let fake = FakeHttp::start(move |request, own| match request.split(' ').nth(1).unwrap() {
            path if path.starts_with("/v2/") && !request.contains("Bearer golden-ticket") => {
                (401, format!(r#"www-authenticate: Bearer realm="http://{own}/token""#), String::new())
            }
            path if path.starts_with(refuser) => (403, String::new(), format!("bad {} here", known[..count].join(" "))),
            path if path.starts_with("/token") => (200, String::new(), json!({"token": "golden-ticket"}).to_string()),
            _ => (307, "location: /signed?sig=wax-seal".into(), String::new()),
        })
        .await;
        world.write("config.json", json!({"auths": {&fake.address: {"auth": LOGIN}}}).to_string());
        assert_has(verdict(check_at(&world, &fake.address)).await, &format!("says: bad {}here;", "*** ".repeat(count)));
    }
}
