//! Real Chromium, with no window, driven over its DevTools pipe.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use crate::{PATIENCE, World, eventually, skip_unless};

pub struct Browser {
    commands: ChildStdin,
    answers: BufReader<ChildStdout>,
    last_id: u64,
    session: Option<Value>,
    _process: Child,
}

fn chromium() -> Option<PathBuf> {
    let path = std::env::var_os("PATH")?;
    std::env::split_paths(&path).map(|directory| directory.join("chromium")).find(|program| program.exists())
}

impl Browser {
    pub fn is_lacking() -> bool {
        skip_unless(chromium().is_some(), "chromium")
    }

    pub async fn start(world: &World) -> Self {
        // Chromium reads descriptor 3 and writes descriptor 4.
        let mut command = Command::new("sh");
        command.args(["-c", r#"exec "$@" 3<&0 4>&1 </dev/null >&2"#, "sh"]).arg(chromium().unwrap());
        command.args(["--headless", "--remote-debugging-pipe", "--no-sandbox", "--disable-gpu", "--no-proxy-server"]);
        command.args(["--disable-background-networking", "--disable-component-update", "--disable-crash-reporter"]);
        command.arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1").arg("--disable-dev-shm-usage");
        command.arg(format!("--user-data-dir={}", world.path("chromium").display())).env("HOME", world.directory());
        let log = std::fs::File::create(world.path("chromium.log")).unwrap();
        let mut process =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log).kill_on_drop(true).spawn().unwrap();
        let (commands, answers) = (process.stdin.take().unwrap(), BufReader::new(process.stdout.take().unwrap()));
        let mut browser = Self { commands, answers, last_id: 0, session: None, _process: process };
        let tab = browser.call("Target.createTarget", json!({"url": "about:blank"})).await["targetId"].take();
        let mut attached = browser.call("Target.attachToTarget", json!({"targetId": tab, "flatten": true})).await;
        browser.session = Some(attached["sessionId"].take());
        browser
    }

    /// A call that fails, as one does while the tab is between two pages, gives null.
    async fn call(&mut self, method: &str, params: Value) -> Value {
        self.last_id += 1;
        let mut command = json!({"id": self.last_id, "method": method, "params": params});
        if let Some(session) = &self.session {
            command["sessionId"] = session.clone();
        }
        self.commands.write_all(format!("{command}\0").as_bytes()).await.unwrap();
        loop {
            let mut bytes = Vec::new();
            tokio::time::timeout(PATIENCE, self.answers.read_until(0, &mut bytes)).await.unwrap().unwrap();
            let mut answer: Value =
                serde_json::from_slice(bytes.strip_suffix(b"\0").expect("Chromium has ended")).unwrap();
            if answer["id"] == self.last_id {
                return answer["result"].take();
            }
        }
    }

    pub async fn open(&mut self, url: &str) {
        self.call("Page.navigate", json!({"url": url})).await;
    }

    pub async fn evaluate(&mut self, script: &str) -> Value {
        self.call("Runtime.evaluate", json!({"expression": script, "returnByValue": true})).await["result"]["value"]
            .take()
    }

    /// Waits until a reader can see `words`, and gives all the page's text.
    pub async fn until_shown(&mut self, words: &str) -> String {
        eventually(words, async || {
            let text = self.evaluate("document.readyState == 'complete' && document.body.innerText").await;
            text.as_str().filter(|text| text.contains(words)).map(String::from).ok_or(text)
        })
        .await
    }

    /// Clicks the link or the button whose text starts with `words`.
    pub async fn click(&mut self, words: &str) {
        let all = "[...document.querySelectorAll('a, button, summary')]";
        let script = format!("{all}.find(one => one.innerText.startsWith({})).click() ?? 'done'", json!(words));
        assert_eq!(self.evaluate(&script).await, "done", "nothing to click says {words:?}");
    }

    pub async fn save_picture(&mut self, path: &Path, [width, height]: [u32; 2]) {
        let screen = json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.call("Emulation.setDeviceMetricsOverride", screen).await;
        let picture = self.call("Page.captureScreenshot", json!({})).await;
        std::fs::write(path, BASE64_STANDARD.decode(picture["data"].as_str().unwrap()).unwrap()).unwrap();
    }
}
