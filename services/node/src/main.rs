use clap::Parser;

/// Reports this node's facts and metrics
#[derive(Parser)]
#[command(name = "pillion-node", version)]
struct Program {
    #[command(flatten)]
    args: pillion_node::Args,
    #[command(flatten)]
    nats: pillion_bus::NatsArgs,
}

fn main() -> std::process::ExitCode {
    let Program { args, nats } = Program::parse();
    pillion_node::run(&nats, args)
}
