use clap::Parser;

/// Keeps Consul's ingress-gateway entries as declared
#[derive(Parser)]
#[command(name = "pillion-ingress", version)]
struct Program {
    #[command(flatten)]
    args: pillion_ingress::Args,
    #[command(flatten)]
    nats: pillion_bus::NatsArgs,
}

fn main() -> std::process::ExitCode {
    let Program { args, nats } = Program::parse();
    pillion_ingress::run(&nats, args)
}
