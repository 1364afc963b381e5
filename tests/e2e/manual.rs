//! The commands in the README and in "Getting started", run as they stand.

use std::process::Command;

use pillion_local::provision::{CONSUL, ENVOY, NATS};
use pillion_local::{Process, Scratch};
use pillion_tests::{FakeHttp, assert_has, eventually, fake_program, pillion, program, run};
use rustix::process::{Pid, Signal, kill_process_group};

use crate::repository;

/// A reader's terminals. `cargo run --` stands for the command that is already built.
struct Reader {
    dev: Option<Process>,
    /// This shell has started programs with `&`.
    jobs: Option<Process>,
    exports: String,
    scratch: Scratch,
}

impl Reader {
    async fn new() -> Self {
        let scratch = Scratch::new("pillion-").unwrap();
        let built = format!("exec '{}' \"$@\"", pillion().get_program().display());
        fake_program(&scratch.path().join("bin/pillion"), &built).await;
        // One of the other two is running now, and `just check-install` tries the last.
        let cargo = format!("case $1 in run) shift 2; {built};; test | install) ;; *) exit 64;; esac");
        fake_program(&scratch.path().join("bin/cargo"), &cargo).await;
        std::os::unix::fs::symlink(repository("examples"), scratch.path().join("examples")).unwrap();
        Self { dev: None, jobs: None, exports: String::new(), scratch }
    }

    fn shell(&self, script: &str) -> Command {
        let (mut bash, directory) = (pillion_local::command("bash"), self.scratch.path());
        bash.args(["-ec", &format!("{}\n{script}", self.exports)]).current_dir(directory).env("TMPDIR", directory);
        bash.envs(pillion().get_envs().filter_map(|(name, value)| Some((name, value?))));
        bash.env("PATH", format!("{}/bin:/usr/bin:/bin", directory.display()));
        bash.env("PILLION_NATS_SERVER", program(&NATS)).env("PILLION_CONSUL", program(&CONSUL));
        bash.env("PILLION_ENVOY", program(&ENVOY));
        bash
    }

    /// Gives what it printed.
    async fn enter(&mut self, block: &str) -> String {
        if block.lines().any(|line| line.ends_with(" &")) {
            let shell = self.shell(&format!("{block}wait"));
            self.jobs = Some(Process::start("jobs", shell, self.scratch.path()).unwrap());
            return String::new();
        }
        let Some(line) = block.lines().find(|line| runs_until_ctrl_c(line)) else {
            let ended = run(self.shell(&format!("exec 2>&1\n{block}")), b"").await;
            return ended.exits(block.contains("# exits 1").into()).out;
        };
        let dev = Process::start("dev", self.shell(&format!("exec {line}")), self.scratch.path()).unwrap();
        let log =
            eventually(line, async || if dev.log().contains("Ctrl-C") { Ok(dev.log()) } else { Err(dev.log()) }).await;
        self.exports.extend(log.split_inclusive('\n').filter(|line| line.starts_with("export ")));
        self.dev = Some(dev);
        run(self.shell(&block.replace(line, "")), b"").await.exits(0);
        log
    }

    /// Enters each `sh` block. Each line of a `text` block must be in what the block before it printed.
    async fn follow(mut self, blocks: &[(&str, &str)]) {
        let mut printed = String::new();
        for (language, block) in blocks {
            match *language {
                "sh" => printed = self.enter(block).await,
                "text" => block.lines().for_each(|line| assert_has(&printed, line)),
                _ => {}
            }
        }
        assert!(self.dev.as_mut().expect("the page never starts `dev`").stop().await.unwrap().success());
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        // The shell leads a process group, which has its jobs.
        if let Some(shell) = self.jobs.as_ref().and_then(|jobs| Pid::from_raw(jobs.id() as i32)) {
            let _ = kill_process_group(shell, Signal::KILL);
        }
    }
}

fn runs_until_ctrl_c(line: &str) -> bool {
    line.split(' ').any(|word| word == "dev") && !line.contains(" dev -- ")
}

fn blocks(page: &str) -> Vec<(&str, &str)> {
    page.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap()).collect()
}

#[tokio::test]
async fn the_readmes_commands_work() {
    let page = std::fs::read_to_string(repository("README.md")).unwrap();
    // The audit is for a cluster of the reader's own. Here that is a fake, empty Nomad, beside the Consul of `dev`.
    let nomad = FakeHttp::start(|request, _| {
        let body = if request.contains("/v1/regions") { r#"["global"]"# } else { "[]" };
        (200, "X-Nomad-Index: 1".into(), body.into())
    })
    .await;
    let (mut reader, mut blocks) = (Reader::new().await, blocks(&page));
    reader.exports = format!("export NOMAD_ADDR=http://{}\n", nomad.address);
    let audit = blocks.iter().position(|(_, block)| block.contains(" audit")).unwrap();
    let dev = blocks.iter().position(|(_, block)| block.lines().any(runs_until_ctrl_c)).unwrap();
    blocks.swap(audit, dev);
    reader.follow(&blocks).await;
}

#[tokio::test]
async fn getting_started_works() {
    let page = std::fs::read_to_string(repository("docs/getting-started.md")).unwrap();
    Reader::new().await.follow(&blocks(&page)).await;
}
