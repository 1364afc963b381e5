//! The body of a service's `main`.

use std::process::ExitCode;

use pillion_bus::{Bus, NatsArgs};
use pillion_schemas::Segment;
use pillion_sys::{Secrets, UsageError, run_until_signal};

use crate::{Clock, Environment, NodeArgs, Random, Runtime, ServiceArgs, http};

/// Runs a service, of the cluster or of one `node`, until it fails or is told to stop.
pub fn run(
    name: &'static str,
    node: Option<&NodeArgs>,
    nats: &NatsArgs,
    args: &ServiceArgs,
    serve: impl AsyncFnOnce(&Runtime) -> anyhow::Result<()>,
) -> ExitCode {
    let serve_until = async |stop| {
        let runtime = start(name, node, nats, args).await?;
        tokio::select! {
            ended = serve(&runtime) => ended?,
            () = stop => tracing::info!("stopping"),
        }
        // Passes are cut off where they are. Each is safe to kill, so waiting would only delay the standby.
        runtime.stop().await;
        anyhow::Ok(())
    };
    run_until_signal(&args.log, async |stop| serve_until(stop).await.map_err(mark_usage_error))
}

async fn start(
    name: &'static str,
    node: Option<&NodeArgs>,
    nats: &NatsArgs,
    args: &ServiceArgs,
) -> anyhow::Result<Runtime> {
    let node = node.map(NodeArgs::name).transpose()?;
    let inbox = pillion_bus::inbox(name, node.as_ref().map(Segment::as_str));
    let bus = Bus::connect_eventually(nats, &format!("pillion-{name}"), &inbox).await?;
    let environment = Environment { bus, clock: Clock::System, random: Random::default() };
    let runtime = Runtime::new(name, environment, args.resync, Secrets::new(args.secrets_dir.clone()));
    if let Some(address) = args.http {
        http::serve_probes(address, runtime.clone()).await?;
    }
    tracing::info!(version = env!("CARGO_PKG_VERSION"), "pillion-{name} started");
    Ok(runtime)
}

/// Wrong NATS settings exit with 2, like any other mistake in flags or variables.
fn mark_usage_error(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref() {
        Some(pillion_bus::Error::Settings(_)) => UsageError(format!("{error:#}")).into(),
        _ => error,
    }
}
