//! Following a task's output.

use pillion_local::Process;
use pillion_tests::{World, eventually, until};
use serde_json::json;

use super::site::{Site, is_lacking};
use super::task;

const KEY: &str = "workload.n1.shop";
/// Three such batches fill more than both of a task's log files.
const BATCH_LINES: usize = 3000;

/// The task writes a batch for each file `go-N` that the test makes, and ends after the third.
fn script() -> String {
    let batch = format!("seq -w 1 {BATCH_LINES} | sed s/^/$n-{}/", "x".repeat(1000));
    format!(
        "[ -e /local/ended ] && echo again && exec sleep 1h; echo first; \
         for n in 1 2 3; do until [ -e /local/go-$n ]; do sleep 0.05; done; {batch}; done; touch /local/ended"
    )
}

async fn follows_across_rotations_restarts_and_replacements(driver: &str, next_driver: &str) {
    if is_lacking() {
        return;
    }
    let world = World::new().await;
    let site = Site::new(&world, "n1").await;
    let _services = site.start(&world).await;
    let spec = |driver, script: &str| json!({"tasks": [task("app", driver, script)], "restart_delay": "400ms"});
    world.bus.apply_until(KEY, &spec(driver, &script()), "ready").await;
    let mut command = site.logs_command(&world, "shop", "app");
    command.arg("-f");
    let mut follower = Process::start("follower", command, &site.state).unwrap();
    let mut expected = String::new();
    let mut until_it_adds = async |more: &str| {
        expected += more;
        eventually("the output", async || {
            let log = follower.log();
            let end = &log[log.len().saturating_sub(200)..];
            if log.starts_with(&expected) { Ok(()) } else { Err(format!("{} bytes, ending in {end}", log.len())) }
        })
        .await;
    };

    until_it_adds("first\n").await;
    for batch in 1..=3 {
        std::fs::write(site.local("shop", "app", &format!("go-{batch}")), "").unwrap();
        let line = |number| format!("{batch}-{}{number:04}\n", "x".repeat(1000));
        until_it_adds(&String::from_iter((1..=BATCH_LINES).map(line))).await;
    }
    until_it_adds("again\n").await;
    for (driver, word) in [(driver, "replaced"), (next_driver, "moved")] {
        world.bus.apply(KEY, &spec(driver, &format!("echo {word} >&2; exec sleep 1h"))).await;
        until_it_adds(&format!("{word}\n")).await;
    }
    world.bus.delete_and_wait(KEY).await;
    until("it to end", async || follower.exit_status().is_some()).await;
    assert_eq!((follower.exit_status().unwrap().code(), &follower.log()[expected.len()..]), (Some(0), ""));
}

#[tokio::test]
async fn a_docker_tasks_output_is_followed_with_no_line_lost_or_repeated() {
    follows_across_rotations_restarts_and_replacements("docker", "exec").await;
}

#[tokio::test]
async fn an_exec_tasks_output_is_followed_with_no_line_lost_or_repeated() {
    follows_across_rotations_restarts_and_replacements("exec", "docker").await;
}
