use clap::Parser;

/// With 100,000 resources, glibc's allocator would take a fifth of a restart.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Picks the Envoy image that a Consul agent supports
#[derive(Parser)]
#[command(name = "pillion-resolver", version)]
struct Program {
    #[command(flatten)]
    args: pillion_resolver::Args,
    #[command(flatten)]
    nats: pillion_bus::NatsArgs,
}

fn main() -> std::process::ExitCode {
    let Program { args, nats } = Program::parse();
    pillion_resolver::run(&nats, args)
}
