//! Running the `pillion` command, and its services.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use pillion_local::{Port, Process, Signal};
use reqwest::Method;
use serde_json::Value;
use tokio::io::AsyncWriteExt;

use crate::{PATIENCE, http, until};

/// The command under test.
pub fn pillion() -> Command {
    let beside = || std::env::current_exe().unwrap().with_file_name("pillion-under-test").into();
    pillion_at(std::env::var_os("CARGO_BIN_EXE_pillion-under-test").unwrap_or_else(beside).as_ref())
}

/// Any build of the command.
pub fn pillion_at(program: &Path) -> Command {
    let mut command = pillion_local::command(program);
    // Should a test name a public registry by mistake, the request ends at a port of ours where nothing listens.
    static NOWHERE: std::sync::LazyLock<Port> = std::sync::LazyLock::new(|| Port::reserve().unwrap());
    command
        .env("HTTPS_PROXY", format!("http://{}", NOWHERE.address()))
        .env("NO_PROXY", "127.0.0.1")
        .env("DOCKER_CONFIG", "/nonexistent");
    command
}

#[derive(Debug)]
pub struct Run {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Run {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "stdout:\n{}\nstderr:\n{}", self.out, self.err);
        self
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap()
    }
}

/// Runs a command to its end.
pub async fn run(command: Command, input: &[u8]) -> Run {
    let mut command = tokio::process::Command::from(command);
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    // It may well end without reading.
    let _ = child.stdin.take().unwrap().write_all(input).await;
    let output =
        tokio::time::timeout(PATIENCE, child.wait_with_output()).await.expect("the command did not end").unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Run { code: output.status.code(), out: text(&output.stdout), err: text(&output.stderr) }
}

/// Writes a shell script. Another program does the writing: a descriptor of ours could leak into
/// another test's child, and keep the script from being run.
pub async fn fake_program(path: &Path, script: &str) {
    let mut install = Command::new("install");
    install.args(["-D", "/dev/stdin"]).arg(path);
    run(install, format!("#!/bin/sh\nPATH=/usr/bin:/bin\n{script}\n").as_bytes()).await.exits(0);
}

/// `pillion serve ...`, which can be stopped and started again.
pub struct Service {
    /// For the next start, in place of the command under test.
    pub program: Option<PathBuf>,
    name: String,
    arguments: Vec<String>,
    variables: BTreeMap<String, String>,
    directory: PathBuf,
    http: Port,
    process: Option<Process>,
}

impl Service {
    pub(crate) fn new(name: &str, arguments: &[&str], directory: &Path) -> Self {
        let (arguments, http) = (arguments.iter().map(ToString::to_string).collect(), Port::reserve().unwrap());
        Self {
            program: None,
            name: name.into(),
            arguments,
            variables: BTreeMap::new(),
            directory: directory.into(),
            http,
            process: None,
        }
    }

    pub fn with(mut self, variable: &str, value: impl ToString) -> Self {
        self.set(variable, value);
        self
    }

    /// For the next start.
    pub fn set(&mut self, variable: &str, value: impl ToString) {
        self.variables.insert(variable.into(), value.to_string());
    }

    pub fn command(&self) -> Command {
        let mut command = self.program.as_deref().map_or_else(pillion, pillion_at);
        command
            .arg("serve")
            .args(&self.arguments)
            .env("PILLION_HTTP", self.http.address().to_string())
            .envs(&self.variables);
        command
    }

    fn spawn(&mut self, command: Command) {
        self.kill();
        self.process = Some(Process::start(&self.name, command, &self.directory).unwrap());
    }

    /// Starts it, after a SIGKILL if it runs.
    pub fn start(&mut self) {
        self.spawn(self.command());
    }

    /// Starts it so that it gets SIGKILL at its `count`th failpoint between steps.
    pub fn start_doomed(&mut self, count: u32) {
        let mut command = self.command();
        command.env("PILLION_TEST_KILL_AT", count.to_string());
        self.spawn(command);
    }

    /// Starts it, and waits until it serves or stands by.
    pub async fn up(mut self) -> Self {
        self.start();
        self.ready().await;
        self
    }

    pub async fn ready(&self) {
        crate::eventually(&self.name, async || match self.get("/readyz").await {
            Some((200, _)) => Ok(()),
            other => Err(other),
        })
        .await;
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    /// SIGTERM, which must end it with 0.
    pub async fn stop(&mut self) {
        if let Some(mut process) = self.process.take() {
            assert_eq!(process.stop().await.and_then(|status| status.code()), Some(0), "{}", process.log());
        }
    }

    pub fn signal(&mut self, signal: Signal) {
        self.process.as_mut().unwrap().signal(signal);
    }

    pub fn has_ended(&mut self) -> bool {
        self.process.as_mut().is_none_or(|process| process.exit_status().is_some())
    }

    /// Of all its runs.
    pub fn log(&self) -> String {
        std::fs::read_to_string(self.directory.join(format!("{}.log", self.name))).unwrap_or_default()
    }

    pub async fn get(&self, path: &str) -> Option<(u16, String)> {
        http(Method::GET, &format!("http://{}{path}", self.http.address()), "", String::new()).await.ok()
    }

    /// The sum of the series whose lines start with `prefix`.
    pub async fn metric(&self, prefix: &str) -> f64 {
        self.sum(prefix, "").await
    }

    /// A node's services put the node's labels first, so `label` may be anywhere.
    async fn sum(&self, prefix: &str, label: &str) -> f64 {
        let (_, text) = self.get("/metrics").await.unwrap_or_default();
        text.lines()
            .filter(|line| line.starts_with(prefix) && line.contains(label))
            .filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok())
            .sum()
    }

    /// Waits for some more passes: the way to see that a service goes on doing nothing.
    pub async fn more_passes(&self) {
        self.passes(6).await;
    }

    /// The same for the kind of `key` alone, since another kind's passes do not show that one of this kind has ended.
    pub async fn more_passes_over(&self, key: &str) {
        let (kind, _) = key.split_once('.').unwrap();
        self.until_passes(&format!("kind=\"{kind}\""), 6).await;
    }

    pub async fn passes(&self, count: u8) {
        self.until_passes("", count).await;
    }

    async fn until_passes(&self, label: &str, count: u8) {
        let passes = async || self.sum("pillion_pass_duration_seconds_count", label).await;
        let before = passes().await;
        until("more passes", async || passes().await >= before + f64::from(count)).await;
    }
}
