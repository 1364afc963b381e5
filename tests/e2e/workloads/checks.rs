//! Script checks.

use pillion_tests::{World, eventually, until};
use serde_json::json;

use super::site::{Site, is_lacking, output};
use super::{images, task};

async fn goes_through_every_state(driver: &str) {
    if is_lacking() {
        return;
    }
    let world = World::with_acls().await;
    world.token("shop", r#"service "shop" { policy = "write" }"#).await;
    let site = Site::new(&world, "n1").await;
    let _services = site.start(&world).await;
    let shell = if driver == "docker" { "busybox".into() } else { images::busybox() };
    let check = json!({"type": "script", "command": shell, "args": ["sh", "-c", "echo in ${NOMAD_TASK_NAME}; . /local/verdict"], "interval": "1s", "timeout": "2s"});
    let spec = json!({
        "services": [{"name": "shop", "task": "app", "token": "shop", "checks": [check]}], "restart_delay": "1h",
        "tasks": [task("other", driver, "exec sleep 1h"), task("app", driver, "until [ -e /local/stop ]; do sleep 0.1; done")],
    });
    let id = world.bus.apply_until("workload.n1.shop", &spec, "ready").await["result"]["id"].take();
    let becomes = async |status: &str, words: &str| {
        eventually(words, async || {
            let check =
                world.consul.get("agent/checks").await[format!("_pillion-{}-shop.0", id.as_str().unwrap())].take();
            if check["Status"] == status && check["Output"].as_str().unwrap().contains(words) {
                Ok(())
            } else {
                Err(check)
            }
        })
        .await;
    };
    // A length of sleep that no other test uses.
    let hang = format!("sleep {}", &site.bridge[2..]);
    for (script, status, words) in [
        ("exit 0", "passing", "in app"),
        ("echo slow >&2; exit 1", "warning", "slow"),
        ("exit 7", "critical", "in app"),
        ("seq 5000; exit 0", "passing", "4999\n5000"),
        (&format!("{hang}; exit 0"), "critical", "timed out after 2s"),
        ("echo again", "passing", "again"),
    ] {
        std::fs::write(site.local("shop", "app", "verdict"), script).unwrap();
        becomes(status, words).await;
    }
    until("the script that hung to be killed", async || {
        !output("ps -eo args").lines().any(|line| line.ends_with(&hang))
    })
    .await;
    std::fs::write(site.local("shop", "app", "stop"), "").unwrap();
    becomes("critical", "the task `app` is not running").await;
    world.bus.delete_and_wait("workload.n1.shop").await;
}

#[tokio::test]
async fn a_script_runs_inside_a_docker_task() {
    goes_through_every_state("docker").await;
}

#[tokio::test]
async fn a_script_runs_inside_an_exec_task() {
    goes_through_every_state("exec").await;
}
