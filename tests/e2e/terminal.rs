//! The command in a shell: colour, closed pipes and completions.

use std::process::{Command, Stdio};

use pillion_tests::{Run, World, assert_has, pillion, run};

use crate::repository;

/// Runs a line of bash, in which `$P` is the command.
fn shell(world: &World, line: &str) -> Command {
    let mut bash = pillion_local::command("bash");
    bash.args(["-c", line]).env("P", pillion().get_program()).env("NATS_URL", world.nats.url());
    bash.env("TERM", "xterm").env_remove("NO_COLOR").env_remove("CLICOLOR").env_remove("CLICOLOR_FORCE");
    bash
}

#[tokio::test]
async fn there_is_colour_only_on_a_terminal_and_without_no_color() {
    let world = World::new().await;
    let _resolver = world.service("resolver", &["resolver"]).up().await;
    world.bus.apply_until("image.n1.a", &serde_json::json!({"verify": "off", "versions": ["1.30.1"]}), "ready").await;
    let on_a_terminal = async |line: &str| -> Run {
        run(shell(&world, &format!("script --quiet --command '{line}' /dev/null")), b"").await
    };
    for (arguments, painted) in [("get", "\x1b[32mready"), ("explain nothing", "\x1b[31merror:"), ("--help", "\x1b[")] {
        assert_has(on_a_terminal(&format!("$P {arguments}")).await.out, painted);
        for line in [format!("NO_COLOR=1 $P {arguments}"), format!("$P {arguments} 2>&1 | cat")] {
            let out = on_a_terminal(&line).await.out;
            assert!(!out.is_empty() && !out.contains('\x1b'), "{line}: {out}");
        }
    }
    assert!(!on_a_terminal("$P get -o json").await.out.contains('\x1b'));
}

#[tokio::test]
async fn a_closed_pipe_ends_it_quietly() {
    let world = World::new().await;
    let _resolver = world.service("resolver", &["resolver"]).up().await;
    world.bus.apply_until("image.n1.a", &serde_json::json!({"verify": "off", "versions": ["1.30.1"]}), "ready").await;
    for arguments in
        ["get", "export", "watch", "explain", "completions zsh", "permissions publisher", "validate -f .", "--help"]
    {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = pillion();
        command.args(arguments.split(' ')).env("NATS_URL", world.nats.url()).current_dir(repository("examples"));
        command.stdout(writer).stderr(Stdio::piped());
        let child = tokio::process::Command::from(command).kill_on_drop(true).spawn().unwrap();
        let mut ended = std::pin::pin!(child.wait_with_output());
        // Another test's child may hold the reading end for a moment, and `watch` then needs more to write.
        let ended = loop {
            tokio::select! {
                ended = &mut ended => break ended.unwrap(),
                _ = world.bus.apply_until("image.n1.b", &serde_json::Value::Null, "rejected"), if arguments == "watch" => {}
            }
        };
        let said = String::from_utf8_lossy(&ended.stderr);
        assert!(ended.status.success() && !said.contains("pipe") && !said.contains("error"), "{arguments}: {said}");
    }
}

#[tokio::test]
async fn bash_completes_commands_and_flags() {
    let world = World::new().await;
    let script = r#"source <($P completions bash)
        COMP_WORDS=(pillion val) COMP_CWORD=1; _pillion pillion val pillion; echo "${COMPREPLY[@]}"
        COMP_WORDS=(pillion apply --pr) COMP_CWORD=2; _pillion pillion --pr apply; echo "${COMPREPLY[@]}"
        COMP_WORDS=(pillion serve csi-dir --da) COMP_CWORD=3; _pillion pillion --da csi-dir; echo "${COMPREPLY[@]}""#;
    assert_eq!(run(shell(&world, script), b"").await.exits(0).out, "validate\n--prune\n--data-dir\n");
}

#[tokio::test]
async fn a_duration_that_no_clock_can_hold_is_a_wrong_call() {
    for flag in [["gc", "--older-than"], ["get", "--stuck"], ["apply", "--timeout"]] {
        for (value, cause) in [("18446744073709551615s 1000000000ns", "with its unit"), ("999years", "at most")] {
            let mut command = pillion();
            command.args(flag).arg(value);
            assert_has(run(command, b"").await.exits(2).err, cause);
        }
    }
}
