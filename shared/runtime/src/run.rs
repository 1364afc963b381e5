//! The body of a service's `main`.

use std::process::ExitCode;

use pillion_bus::NatsArgs;
use pillion_sys::{UsageError, run_until_signal};

use crate::{NodeArgs, Runtime, ServiceArgs};

/// Runs a service, of the cluster or of one `node`, until it fails or is told to stop.
pub fn run(
    name: &'static str,
    node: Option<&NodeArgs>,
    nats: &NatsArgs,
    args: &ServiceArgs,
    serve: impl AsyncFnOnce(&Runtime) -> anyhow::Result<()>,
) -> ExitCode {
    let serve_until = async |stop| {
        let host = Runtime::start(name, node, nats, args).await?;
        tokio::select! {
            ended = serve(&host) => ended?,
            () = stop => tracing::info!("stopping"),
        }
        // Passes are cut off where they are. Each is safe to kill, so waiting would only delay the standby.
        host.stop().await;
        anyhow::Ok(())
    };
    run_until_signal(&args.log, async |stop| serve_until(stop).await.map_err(mark_usage_error))
}

/// Wrong NATS settings exit with 2, like any other mistake in flags or variables.
fn mark_usage_error(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref() {
        Some(pillion_bus::Error::Settings(_)) => UsageError(format!("{error:#}")).into(),
        _ => error,
    }
}
