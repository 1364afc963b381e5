use clap::Parser;

/// Publishes and unpublishes CSI volumes, retrying until done
#[derive(Parser)]
#[command(name = "pillion-csi", version)]
struct Program {
    #[command(flatten)]
    args: pillion_csi::Args,
    #[command(flatten)]
    nats: pillion_bus::NatsArgs,
}

fn main() -> std::process::ExitCode {
    let Program { args, nats } = Program::parse();
    pillion_csi::run(&nats, args)
}
