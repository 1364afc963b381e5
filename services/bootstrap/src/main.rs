use clap::Parser;

/// Registers services with Consul and writes Envoy's bootstrap
#[derive(Parser)]
#[command(name = "pillion-bootstrap", version)]
struct Program {
    #[command(flatten)]
    args: pillion_bootstrap::Args,
    #[command(flatten)]
    nats: pillion_bus::NatsArgs,
}

fn main() -> std::process::ExitCode {
    let Program { args, nats } = Program::parse();
    pillion_bootstrap::run(&nats, args)
}
