use clap::Parser;

/// Gives Prometheus what is stuck or about to expire, in the whole fleet
#[derive(Parser)]
#[command(name = "pillion-monitor", version)]
struct Program {
    #[command(flatten)]
    args: pillion_monitor::Args,
    #[command(flatten)]
    nats: pillion_bus::NatsArgs,
}

fn main() -> std::process::ExitCode {
    let Program { args, nats } = Program::parse();
    pillion_monitor::run(&nats, &args)
}
