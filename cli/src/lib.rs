//! The `pillion` command: arguments in, a library call, text out.
//!
//! Start at `Command` below, which names each module in `commands`. `args` has the flags that commands share, and
//! `output` the printing. What a command decides is in `pillion-client`, or in the service that it concerns.
#![doc(hidden)]

mod args;
mod commands;
mod nats_users;
mod output;

use std::process::ExitCode;

use clap::CommandFactory;
use pillion_bus::NatsArgs;
use pillion_sys::UsageError;

use commands::*;
use output::colour::{BAD, STDERR};

/// Keeps the plumbing beside a Consul service mesh correct, over NATS
#[derive(clap::Parser)]
#[command(
    name = "pillion",
    version,
    after_help = "Try it: pillion dev\n\nExit codes: 0 success, 1 failure, 2 a wrong call or an invalid file, 3 diff could not compare."
)]
struct Program {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    nats: NatsArgs,
}

#[derive(clap::Subcommand)]
#[expect(clippy::large_enum_variant, reason = "there is one, made once")]
enum Command {
    /// Send the resources in files that have changed, as desired state
    Apply(apply::Apply),
    /// Show the fleet on one screen, grouped by cause; exit 1 if something needs someone
    Status(status::Status),
    /// Show statuses
    Get(get::Get),
    /// Show statuses, then each change
    #[command(after_help = "Examples:\n  pillion watch claim\n  pillion watch -l repo=shop -o json")]
    Watch(get::Query),
    /// Delete resources, and clean up what they made
    Delete(delete::Delete),
    /// Show a resource's earlier messages, newest first
    History(history::History),
    /// Send an earlier spec of a resource again
    Rollback(rollback::Rollback),
    /// Show what apply would change; exit 1 if anything, and 3 if it cannot compare
    Diff(diff::Diff),
    /// Print resources as files that apply takes
    Export(export::Export),
    /// Print the resources that replace something which Consul has deprecated
    #[command(subcommand)]
    Migrate(migrate::Migrate),
    /// Check files, with no server
    Validate(validate::Validate),
    /// Explain a reason code or a kind
    Explain(explain::Explain),
    /// Find what is broken in a Nomad and Consul cluster, with no NATS; without --fix it only reads
    Audit(audit::Audit),
    /// Check a Consul agent, a token and certificates step by step, with no NATS
    Doctor(doctor::Doctor),
    /// Check images in a registry, with no NATS
    #[command(subcommand)]
    Image(image::Image),
    /// Take a volume from a node
    #[command(subcommand)]
    Volume(volume::Volume),
    /// List the services that are running
    Services(services::Services),
    /// Drain a node, or forget a dead one
    #[command(subcommand)]
    Node(node::Node),
    /// Remove old, finished tombstones and their statuses
    Gc(gc::Gc),
    /// Create pillion's stream and buckets in NATS
    Setup(setup::Setup),
    /// Print the least NATS permissions and ACL policies for a role
    Permissions(permissions::Permissions),
    /// Make the NATS credentials for a role, or for a new node
    Credentials(credentials::Credentials),
    /// Run a service
    #[command(subcommand)]
    Serve(Service),
    /// Run NATS, Consul, a CSI plugin and the core services on this machine
    Dev(dev::Dev),
    /// Print a script that completes commands and flags in a shell
    Completions(completions::Completions),
}

#[derive(clap::Subcommand)]
#[expect(clippy::large_enum_variant, reason = "there is one, made once")]
enum Service {
    /// Pick the Envoy image that a Consul agent supports
    Resolver(pillion_resolver::Args),
    /// Register services with Consul and write Envoy's bootstrap
    Bootstrap(pillion_bootstrap::Args),
    /// Keep Consul's config entries as declared
    Ingress(pillion_ingress::Args),
    /// Publish and unpublish CSI volumes
    Csi(pillion_csi::Args),
    /// Report this node's facts and metrics
    Node(pillion_node::Args),
    /// Run task groups in the mesh
    Workload(pillion_workload::Args),
    /// Keep one resource on many nodes, and change it a few nodes at a time
    Rollout(pillion_rollout::Args),
    /// Pin verified Envoy images on the nodes of an unmodified Nomad
    Nomad(pillion_nomad::Args),
    /// Give Prometheus what is stuck or about to expire, in the whole fleet
    Monitor(pillion_monitor::Args),
    /// A CSI plugin whose volumes are directories, for trying pillion
    CsiDir(pillion_csi_dir::Args),
}

/// Returns the definition of every command and flag. `tools/man` makes the manual pages from it.
pub fn definition() -> clap::Command {
    Program::command()
}

pub fn main() -> ExitCode {
    if let Some(code) = pillion_workload::run_as_shim() {
        return code;
    }
    let Program { command, nats } = pillion_bootstrap::parse_arguments(&["serve", "bootstrap"]);
    match command {
        Command::Serve(Service::Resolver(args)) => pillion_resolver::run(&nats, args),
        Command::Serve(Service::Bootstrap(args)) => pillion_bootstrap::run(&nats, args),
        Command::Serve(Service::Ingress(args)) => pillion_ingress::run(&nats, args),
        Command::Serve(Service::Csi(args)) => pillion_csi::run(&nats, args),
        Command::Serve(Service::Node(args)) => pillion_node::run(&nats, args),
        Command::Serve(Service::Workload(args)) => pillion_workload::run(&nats, args),
        Command::Serve(Service::Nomad(args)) => pillion_nomad::run(&nats, args),
        Command::Serve(Service::CsiDir(args)) => pillion_csi_dir::run(args),
        Command::Serve(Service::Monitor(args)) => pillion_monitor::run(&nats, &args),
        Command::Serve(Service::Rollout(args)) => pillion_rollout::run(&nats, &args),
        Command::Status(status) => finish(status.run(&nats)),
        Command::History(history) => finish(history.run(&nats)),
        Command::Rollback(rollback) => finish(rollback.run(&nats)),
        Command::Credentials(credentials) => finish(async { credentials.run(&nats) }),
        Command::Services(services) => finish(services.run(&nats)),
        Command::Node(node) => finish(node.run(&nats)),
        Command::Gc(gc) => finish(gc.run(&nats)),
        Command::Apply(apply) => finish(apply.run(&nats)),
        Command::Get(get) => finish(get.run(&nats)),
        Command::Watch(query) => finish(query.watch(&nats)),
        Command::Delete(delete) => finish(delete.run(&nats)),
        Command::Validate(validate) => finish(async { validate.run() }),
        Command::Explain(explain) => finish(async { explain.run() }),
        Command::Image(image::Image::Check(check)) => finish(check.run()),
        Command::Audit(audit) => finish(audit.run()),
        Command::Doctor(doctor) => finish(doctor.run()),
        Command::Volume(volume::Volume::Detach(detach)) => finish(detach.run(&nats)),
        Command::Diff(diff) => finish_or(diff::NOT_COMPARED, diff.run(&nats)),
        Command::Export(export) => finish(export.run(&nats)),
        Command::Migrate(migrate::Migrate::Ingress(ingress)) => finish(ingress.run(&nats)),
        Command::Setup(setup) => finish(setup.run(&nats)),
        Command::Permissions(permissions) => finish(async { permissions.run(&nats) }),
        Command::Completions(completions) => finish(async { completions.run(Program::command()) }),
        Command::Dev(dev) => finish(dev.run()),
    }
}

fn finish(command: impl Future<Output = anyhow::Result<()>>) -> ExitCode {
    finish_or(1, command)
}

/// `failure` is the exit code for what is neither a finding nor a usage error.
fn finish_or(failure: u8, command: impl Future<Output = anyhow::Result<()>>) -> ExitCode {
    let executor = tokio::runtime::Builder::new_current_thread().enable_all().build();
    match executor.map_err(Into::into).and_then(|executor| executor.block_on(command)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<output::PipeClosed>() => ExitCode::SUCCESS,
        Err(error) if error.is::<output::Findings>() => ExitCode::FAILURE,
        Err(error) => {
            output::note(format_args!("{} {error:#}", STDERR.paint(BAD.bold(), "error:")));
            let is_usage_error =
                error.is::<UsageError>() || matches!(error.downcast_ref(), Some(pillion_bus::Error::Settings(_)));
            ExitCode::from(if is_usage_error { 2 } else { failure })
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    /// Returns the words of an example, as `pillion` takes them.
    fn arguments(line: &str) -> Option<Vec<String>> {
        let line = line.strip_prefix("  ")?.split(" > ").next()?.replace("pillion-", "pillion serve ");
        let line = line.replace(" -sidecar-for", " --sidecar-for");
        Some(line.split(' ').skip_while(|word| word.contains('=')).map(String::from).collect())
    }

    fn check_examples(command: &clap::Command, path: &[&str]) {
        let path = [path, &[command.get_name()]].concat();
        command.get_subcommands().for_each(|inner| check_examples(inner, &path));
        if !command.is_subcommand_required_set() {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            let examples: Vec<_> = help.lines().filter_map(arguments).collect();
            assert!(!examples.is_empty(), "{path:?} has no example");
            for words in examples {
                assert_eq!(words[..path.len()], path);
                Program::try_parse_from(&words).unwrap_or_else(|error| panic!("{words:?}: {error}"));
            }
        }
    }

    #[test]
    fn every_command_has_examples_that_parse() {
        check_examples(&Program::command(), &[]);
    }
}
