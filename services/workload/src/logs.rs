//! The `logs` command prints a task's output. It runs on the node, since the output may hold what must not cross the bus.

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use pillion_runtime::NodeArgs;
use pillion_schemas::Name;
use pillion_sys::LogArgs;

use crate::drivers::{DockerDriver, DockerOutput, ExecOutput};
use crate::group::{Group, RunnerDir};
use crate::settings::DockerArgs;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pillion-workload logs shop web
  pillion-workload logs --follow shop web")]
pub(crate) struct Logs {
    workload: Name,
    task: Name,
    /// Go on printing as the task writes, across its restarts, until it is removed from this node
    #[arg(short, long)]
    follow: bool,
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
        let copied = if self.follow { self.follow(&group, task).await } else { self.copy(&group, task).await };
        match copied {
            Err(error) if error.downcast_ref().is_some_and(|e: &io::Error| e.kind() == ErrorKind::BrokenPipe) => Ok(()),
            copied => copied,
        }
    }

    async fn copy(&self, group: &Group, task: &str) -> anyhow::Result<()> {
        let (docker, container, mut out) =
            (DockerDriver::new(self.docker.clone()), group.container(task), io::stdout());
        let has_run = ExecOutput::default().copy_new(group, task, &mut out)?
            || DockerOutput::default().copy_new(&docker, &container, false, &mut out).await?;
        ensure!(has_run, "the task `{task}` is not started; `pillion get workload` says why");
        Ok(out.flush()?)
    }

    /// Ends when the task has left the node. Until then it may be restarted, replaced, or given the other driver.
    async fn follow(&self, group: &Group, task: &str) -> anyhow::Result<()> {
        let (docker, container, mut out) =
            (DockerDriver::new(self.docker.clone()), group.container(task), io::stdout());
        let (mut of_exec, mut of_docker) = (ExecOutput::default(), DockerOutput::default());
        // A node that runs only `exec` tasks may have no Docker, so its absence is then no news.
        let mut expects_docker = true;
        loop {
            let is_on_node = group.task_directory(task).try_exists()?;
            if of_exec.copy_new(group, task, &mut out)? {
                expects_docker = false;
            } else {
                match of_docker.copy_new(&docker, &container, true, &mut out).await {
                    Ok(_) => expects_docker = true,
                    Err(error) if error.is::<io::Error>() => return Err(error),
                    Err(error) if std::mem::take(&mut expects_docker) => tracing::warn!("{error}; trying again"),
                    Err(_) => {}
                }
            }
            out.flush()?;
            if !is_on_node {
                return Ok(());
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}
