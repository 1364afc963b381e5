//! Docker's `config.json` as people have it, and registries that differ from the usual one.

use std::process::Command;

use pillion_tests::{Registry, World, assert_has};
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
