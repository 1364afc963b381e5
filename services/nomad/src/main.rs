use clap::Parser;

/// Pins verified Envoy images on the nodes of an unmodified Nomad
#[derive(Parser)]
#[command(name = "pillion-nomad", version)]
struct Program {
    #[command(flatten)]
    args: pillion_nomad::Args,
    #[command(flatten)]
    nats: pillion_bus::NatsArgs,
}

fn main() -> std::process::ExitCode {
    let Program { args, nats } = Program::parse();
    pillion_nomad::run(&nats, args)
}
