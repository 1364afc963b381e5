//! A plugin that repeats its secrets in what it says. The plugin is a fake.

use pillion_tests::fake_csi::{Abilities, Twist};
use pillion_tests::{Storage, assert_has};
use serde_json::{Value, json};
use tonic::Code;

use super::{claim, cli, storage};
use crate::volumes::{ON_A, VOLUME};

const ECHO: &str = r#"got {"key":"KEY\nHush1\n","password":"Hush2\"\u00e4\u0026"} and Hush3."#;
const HIDDEN: &str = r#"got {"key":"<secret>\n","password":"<secret>"} and <secret>."#;

async fn with_secret() -> Option<Storage> {
    let s = storage(Abilities::default()).await?;
    s.world
        .write("secrets/login", json!({"key": "KEY\nHush1\n", "password": "Hush2\"ä&", "pin": "Hush3\n"}).to_string());
    let spec = json!({"external_id": "v", "access_mode": "single-node-writer", "secret": "login"});
    s.world.bus.apply_until(VOLUME, &spec, "ready").await;
    s.plugin.state().error = ECHO.into();
    Some(s)
}

#[track_caller]
fn assert_hidden(words: &Value) {
    assert_has(words.as_str().unwrap(), HIDDEN);
}

fn assert_logs_are_clean(s: &Storage) {
    let logs = s.controller.log() + &s.nodes["a"].service.log();
    assert!(logs.contains("<secret>") && !logs.contains("Hush"), "{logs}");
}

#[tokio::test]
async fn secrets_are_hidden_when_they_are_escaped_and_in_conditions() {
    let Some(s) = with_secret().await else { return };
    let bus = &s.world.bus;
    s.plugin.set_fate(|call| (call.name == "stage").then_some(Twist::Answer(Code::Internal)));
    assert_hidden(&bus.apply_until(ON_A, &claim(), "PluginError").await["message"]);
    s.plugin.set_fate(|_| None);
    s.publish(ON_A, "v").await;

    s.plugin.state().abnormal.insert("v".into(), ECHO.into());
    let status = bus.status_where(VOLUME, |status| status["warnings"][1].is_object()).await;
    for index in [0, 1] {
        assert_hidden(&status["warnings"][index]["message"]);
    }
    assert_logs_are_clean(&s);
}

#[tokio::test]
async fn secrets_are_hidden_in_the_errors_of_calls_that_carry_none_after_a_restart_or_a_rotation() {
    for restarts in [true, false] {
        let Some(mut s) = with_secret().await else { return };
        s.publish(ON_A, "v").await;
        if restarts {
            s.node("a").service.stop().await;
            s.node("a").service.start();
        } else {
            s.world.write("secrets/login", r#"{"key": "rotated"}"#);
        }
        let bus = &s.world.bus;
        s.plugin.set_fate(|call| call.name.starts_with("un").then_some(Twist::Answer(Code::Unavailable)));
        assert_hidden(&bus.reaches(ON_A, bus.delete(ON_A).await, "PluginError").await["message"]);
        cli(&s.world, "volume detach disk v a --assume-detached --yes").await.exits(0);
        let status = bus.status_where(VOLUME, |status| status["result"]["overrides"][1].is_object()).await;
        for index in [0, 1] {
            assert_hidden(&status["result"]["overrides"][index]["error"]);
        }
        assert_logs_are_clean(&s);
    }
}
