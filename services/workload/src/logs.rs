//! `logs`: a task's output. It is read on the node, since it may hold what must not cross the bus.

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use pillion_runtime::NodeArgs;
use pillion_schemas::Name;
use pillion_sys::LogArgs;

use crate::drivers::{Engine, exec_logs};
use crate::group::{Home, names_in};
use crate::settings::DockerArgs;

#[derive(clap::Args)]
#[command(after_help = "Example:
  pillion-workload logs shop web")]
pub(crate) struct Logs {
    workload: Name,
    task: Name,
    #[command(flatten)]
    node: NodeArgs,
    #[command(flatten)]
    docker: DockerArgs,
    #[command(flatten)]
    log: LogArgs,
}

impl Logs {
    pub(crate) fn run(self) -> ExitCode {
        pillion_sys::run_until_signal(&self.log, async |stop| {
            tokio::select! {
                ended = self.print() => ended,
                () = stop => Ok(()),
            }
        })
    }

    async fn print(&self) -> anyhow::Result<()> {
        let (group, task) = (Home::open(&self.node)?.group(&self.workload), self.task.as_str());
        let directory = group.tasks_directory();
        let tasks = names_in(&directory).with_context(|| format!("cannot read {}", directory.display()))?;
        ensure!(!tasks.is_empty(), "the workload `{}` has no task on this node; check --state-dir", group.name);
        ensure!(tasks.iter().any(|known| known == task), "it has no task `{task}`; it has {}", tasks.join(", "));
        let output = match exec_logs(&group, task)? {
            Some(output) => output,
            None => Engine::new(self.docker.clone()).logs(&group.container(task)).await?,
        };
        std::io::stdout()
            .write_all(&output)
            .or_else(|error| if error.kind() == ErrorKind::BrokenPipe { Ok(()) } else { Err(error.into()) })
    }
}
