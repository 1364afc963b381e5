//! NATS users that have only what `pillion permissions` prints.

use std::path::Path;

use pillion_local::Signal;

use crate::{Client, Run, World, pillion, run, until};

/// Each user's name, and the arguments of `pillion permissions` for it.
const USERS: &[(&str, &str)] = &[
    ("resolver", "resolver"),
    ("ingress", "ingress --datacenter dc1"),
    ("csi-controller", "csi-controller --plugin dir"),
    ("nomad", "nomad"),
    ("rollout", "rollout"),
    ("monitor", "monitor"),
    ("node", "node --node n1"),
    ("bootstrap", "bootstrap --node n1"),
    ("csi-node", "csi-node --node n1 --plugin dir"),
    ("workload", "workload --node n1"),
    ("subscriber", "subscriber"),
    ("publisher", "publisher"),
    ("admin", "admin"),
];

const PASSWORD: &str = "the-one-password";

/// In a world with users, the variables that make `pillion serve ARGUMENTS` the user of its role.
pub(crate) fn login(directory: &Path, arguments: &[&str]) -> Vec<(&'static str, String)> {
    let role = if arguments[0] == "csi" { arguments[..2].join("-") } else { arguments[0].into() };
    let file = directory.join("nats-password");
    if file.exists() { vec![("NATS_USER", role), ("NATS_PASSWORD_FILE", file.display().to_string())] } else { vec![] }
}

impl World {
    /// Services get the user of their role. The test's own client, which gives no name, may do anything.
    pub async fn restrict(&mut self) {
        self.write("nats-password", format!("{PASSWORD}\r\n"));
        self.write_users(|_| true).await;
        self.restart_nats().await;
    }

    /// Takes from every user the subjects that `keep` refuses, and has the running server take that up.
    pub async fn regrant(&mut self, keep: impl Fn(&str) -> bool) {
        self.write_users(keep).await;
        let server = self.nats.process.as_mut().unwrap();
        let before = server.log().matches("Reloaded server").count();
        server.signal(Signal::HUP);
        until("the reload", async || server.log().matches("Reloaded server").count() > before).await;
    }

    async fn write_users(&mut self, keep: impl Fn(&str) -> bool) {
        let mut users = String::new();
        for &(user, role) in USERS {
            let arguments = format!("permissions {role} -o nats");
            let printed = self.cli(&Vec::from_iter(arguments.split(' ')), "").await.exits(0).out;
            let kept = printed.lines().filter(|line| !line.contains('"') || keep(line.trim().trim_matches('"')));
            users += &format!("{{ user: {user}, password: {PASSWORD}\n{}\n}}\n", Vec::from_iter(kept).join("\n"));
        }
        let users = format!("users = [\n{users}{{ user: test, password: unused }}\n]");
        self.nats.config = format!("no_auth_user: test\nauthorization {{ {users} }}");
        self.nats.write_config().unwrap();
    }

    /// White space separates the arguments.
    pub async fn cli_as(&self, user: &str, arguments: &str) -> Run {
        let mut command = pillion();
        command.args(arguments.split_whitespace()).env("NATS_URL", self.nats.url()).current_dir(self.directory());
        command.envs(login(self.directory(), &[user]));
        run(command, b"").await
    }

    pub async fn connect_as(&self, user: &str) -> Client {
        let options = async_nats::ConnectOptions::with_user_and_password(user.into(), PASSWORD.into());
        Client(options.connect(self.nats.url()).await.unwrap())
    }

    /// What the server has denied, from its own log.
    pub fn violations(&self) -> Vec<String> {
        let log = self.nats.process.as_ref().unwrap().log();
        log.lines().filter(|line| line.contains(" Violation")).map(String::from).collect()
    }
}
