//! The `logs` command prints a task's output. It runs on the node, since the output may hold what must not cross the bus.

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use anyhow::{anyhow, ensure};
use pillion_runtime::NodeArgs;
use pillion_schemas::Name;
use pillion_sys::LogArgs;

use crate::drivers::{DockerDriver, exec_logs};
use crate::group::RunnerDir;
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
        let (group, task) = (RunnerDir::open(&self.node)?.group(&self.workload), self.task.as_str());
        let tasks = group.tasks_on_disk().await.map_err(|fault| anyhow!("{}", fault.message()))?;
        ensure!(!tasks.is_empty(), "the workload `{}` has no task on this node; check --state-dir", group.name);
        ensure!(tasks.iter().any(|known| known == task), "it has no task `{task}`; it has {}", tasks.join(", "));
        let output = match exec_logs(&group, task)? {
            Some(output) => output,
            None => DockerDriver::new(self.docker.clone()).logs(&group.container(task)).await?,
        };
        match std::io::stdout().write_all(&output) {
            Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(()),
        }
    }
}
