//! `just up`, `just down` and `just compose` run this program.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

use clap::Parser;
use pillion_stack::{Stack, USERS};

/// Runs deploy/compose.yaml
#[derive(Parser)]
#[command(name = "pillion-stack")]
struct Program {
    #[command(subcommand)]
    command: Command,
    /// Where credentials, bootstraps and mounts are kept
    #[arg(long, env = "PILLION_STACK", value_name = "DIR", default_value = "/var/lib/pillion-stack")]
    directory: PathBuf,
    /// The images' tag
    #[arg(long, env = "PILLION_TAG", default_value = "latest")]
    tag: String,
    /// The first of three ports for NATS, on loopback
    #[arg(long, env = "NATS_PORT", value_name = "PORT", default_value = "4222", value_parser = clap::value_parser!(u16).range(1..=65533))]
    nats_port: u16,
    /// Consul's port, on loopback
    #[arg(long, env = "CONSUL_PORT", value_name = "PORT", default_value = "8500")]
    consul_port: u16,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Start it, or bring it up to date, and print the variables for the command line
    Up,
    /// Remove it, with all its data
    Down,
    /// Run compose on it
    Compose {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let Program { command, directory, tag, nats_port, consul_port } = Program::parse();
    if matches!(command, Command::Up) {
        std::fs::create_dir_all(&directory)?;
    }
    let stack = Stack {
        project: "pillion".into(),
        directory: directory.canonicalize().or_else(|_| std::path::absolute(&directory))?,
        files: vec![Path::new(env!("CARGO_MANIFEST_DIR")).join("../../deploy/compose.yaml")],
        tag,
        runs_workloads: false,
        nats_ports: [0, 1, 2].map(|more| nats_port + more),
        consul_port,
        users: USERS.into(),
    };
    match command {
        Command::Down => stack.down(),
        Command::Compose { arguments } => Err(stack.compose().args(arguments).exec().into()),
        Command::Up => {
            stack.up(|stage| eprintln!("{stage}")).await?;
            // Whoever ran sudo is the one who needs the credentials.
            let caller = std::env::var("SUDO_UID").ok().and_then(|number| number.parse().ok());
            std::os::unix::fs::chown(&stack.directory, caller, None)?;
            eprintln!("all services are ready. To publish to them:\n");
            for (name, value) in stack.variables("publisher") {
                println!("export {name}='{}'", value.replace('\'', r"'\''"));
            }
            Ok(())
        }
    }
}
