//! Volumes from their create to their destroy, on plugins that announce and fail as real ones do.

mod destruction;
mod lifecycle;
mod offers;
mod real;
mod secrets;
mod ways_out;

use pillion_tests::fake_csi::Abilities;
use pillion_tests::{Run, Storage, World};
use serde_json::{Value, json};

const MIB: i64 = 1 << 20;

fn made(capacity: &str, on_delete: &str) -> Value {
    json!({"create": {"capacity": capacity}, "access_mode": "single-node-writer", "on_delete": on_delete})
}

fn claim() -> Value {
    json!({"volume": "v"})
}

async fn storage(abilities: Abilities) -> Option<Storage> {
    Storage::with(abilities, &["a", "b"], "200ms").await
}

async fn cli(world: &World, line: &str) -> Run {
    world.cli(&Vec::from_iter(line.split(' ')), "").await
}

/// Waits for a status whose hint has a command, and gives that command.
async fn hinted(world: &World, key: &str) -> String {
    let command = |status: &Value| {
        status["hint"].as_str()?.split('`').find_map(|part| part.strip_prefix("pillion ")).map(String::from)
    };
    command(&world.bus.status_where(key, |status| command(status).is_some()).await).unwrap()
}
