/// Registers services with Consul and writes Envoy's bootstrap
#[derive(clap::Parser)]
#[command(name = "pillion-bootstrap", version)]
struct Program {
    #[command(flatten)]
    args: pillion_bootstrap::Args,
    #[command(flatten)]
    nats: pillion_bus::NatsArgs,
}

fn main() -> std::process::ExitCode {
    let Program { args, nats } = pillion_bootstrap::parse_arguments(&[]);
    pillion_bootstrap::run(&nats, args)
}
