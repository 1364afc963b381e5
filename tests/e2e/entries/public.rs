//! Other people's entry files, beside `consul config write`. They are no part of this repository.

use std::collections::BTreeMap;

use pillion_tests::{World, run, skipped};
use serde_json::{Value, json};

use super::folders::other_ways_to_save;
use super::*;

/// These are in the manual's list of what pillion refuses and Consul does not.
const OWN_REFUSALS: [&str; 2] = ["a private key must not cross the bus", "appears twice"];

/// Inside a list in an extension's `Arguments`, Consul's reader of HCL makes each block a list of one. Its extensions
/// take that as the block.
fn unlisted(value: Value) -> Value {
    fn inside_arguments(value: Value) -> Value {
        match value {
            Value::Array(mut only) if only.len() == 1 && only[0].is_object() => inside_arguments(only.remove(0)),
            other => each_part(other, |_, part| inside_arguments(part)),
        }
    }
    each_part(value, |key, part| if key == "Arguments" { inside_arguments(part) } else { unlisted(part) })
}

fn each_part(value: Value, change: fn(&str, Value) -> Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(|item| change("", item)).collect(),
        Value::Object(fields) => fields.into_iter().map(|(key, part)| (key.clone(), change(&key, part))).collect(),
        other => other,
    }
}

/// Tells whether Consul took the file.
async fn theirs(world: &World, file: &str) -> Result<(), String> {
    let mut command = world.consul_command("config write");
    command.arg(file);
    let ran = run(command, b"").await;
    if ran.code == Some(0) { Ok(()) } else { Err(ran.err) }
}

/// An API gateway or a route that is stored but has nothing to work with counts as taken.
async fn ours(world: &World, file: &str) -> Result<String, String> {
    let sent = world.cli(&["apply", "--adopt", "--force", "-o", "json", "-f", file], "").await;
    if sent.code != Some(0) {
        return Err(sent.err);
    }
    let sent = &sent.json()[0];
    let key = ["kind", "scope", "name"].map(|part| sent[part].as_str().unwrap()).join(".");
    // Any other fault may rest on an entry that was deleted a moment ago.
    let is_consuls = |status: &Value| status["reason"] == "NotAccepted" || status["message"].to_string().contains("; ");
    let has_answer = |status: &Value| {
        status["generation"] == sent["generation"] && (status["state"] != "reconciling" || is_consuls(status))
    };
    let status = world.bus.status_where(&key, has_answer).await;
    let orphaned = world.bus.send(&key, &json!({"deleted": true, "orphan": true})).await;
    world.bus.reaches(&key, orphaned, "deleted").await;
    if status["state"] == "ready" || status["reason"] == "NotAccepted" {
        Ok(key)
    } else {
        Err(status["message"].to_string())
    }
}

#[tokio::test]
async fn public_files_give_what_consuls_own_command_gives() {
    let Some(directory) = std::env::var_os("PILLION_PUBLIC_ENTRIES") else {
        return skipped("a directory of entry files in PILLION_PUBLIC_ENTRIES");
    };
    let ((world, _writer), reference) = futures::join!(start(), World::with_consul());
    let mut find = std::process::Command::new("find");
    find.arg(directory).args(["-name", "*.hcl", "-o", "-name", "*.json"]);
    let (mut counts, mut differences) = (BTreeMap::<_, usize>::new(), Vec::new());
    for file in run(find, b"").await.exits(0).out.lines() {
        // Most files rest on a protocol that another file sets, so each is tried under both.
        let mut outcome = "refused by both";
        for protocol in ["http", "tcp"] {
            for consul in [&world.consul, &reference.consul] {
                clear(consul).await;
                consul
                    .put(
                        "config",
                        &json!({"Kind": "proxy-defaults", "Name": "global", "Config": {"protocol": protocol}}),
                    )
                    .await;
                for name in ["api", "web", "payments", "backend", "frontend", "counting", "dashboard"] {
                    let subsets = json!({"v1": {}, "v2": {}, "v3": {}});
                    consul.put("config", &json!({"Kind": "service-resolver", "Name": name, "Subsets": subsets})).await;
                }
            }
            match (ours(&world, file).await, theirs(&reference, file).await) {
                (Err(_), Err(_)) => continue,
                (Ok(_), Ok(()))
                    if unlisted(json!(stored(&world.consul).await))
                        == unlisted(json!(stored(&reference.consul).await)) =>
                {
                    outcome = "the same"
                }
                (Err(why), Ok(())) if OWN_REFUSALS.iter().any(|words| why.contains(words)) => {
                    outcome = "refused by pillion"
                }
                (ours, theirs) => {
                    let (mut own, other) = (stored(&world.consul).await, stored(&reference.consul).await);
                    own.retain(|name, entry| other.get(name) != Some(entry));
                    let other = Value::from_iter(own.keys().map(|name| other.get(name).cloned()));
                    differences.push(format!("{file}:\n  {ours:?} {}\n  {theirs:?} {other}", json!(own)));
                    outcome = "different";
                }
            }
            break;
        }
        *counts.entry(outcome).or_default() += 1;

        let clean = world.cli(&["validate", "-o", "json", "-f", file], "").await;
        let copy = format!("copy.{}", file.rsplit('.').next().unwrap().to_uppercase());
        for form in other_ways_to_save(&std::fs::read_to_string(file).unwrap()) {
            world.write(&copy, &form);
            let read = world.cli(&["validate", "-o", "json", "-f", &copy], "").await;
            if (read.code, &read.out) != (clean.code, &clean.out) {
                differences.push(format!(
                    "{file} is misread as:\n{}\n{}{}",
                    String::from_utf8_lossy(&form),
                    read.out,
                    read.err
                ));
            }
        }
    }
    println!("{counts:?}");
    assert!(differences.is_empty(), "{}", differences.join("\n"));
    assert!(counts.get("the same").is_some_and(|same| *same >= 30));
}
