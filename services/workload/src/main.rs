use clap::Parser;

/// Runs task groups in a Consul mesh
#[derive(Parser)]
#[command(name = "pillion-workload", version)]
struct Program {
    #[command(flatten)]
    args: pillion_workload::Args,
    #[command(flatten)]
    nats: pillion_bus::NatsArgs,
}

fn main() -> std::process::ExitCode {
    if let Some(code) = pillion_workload::run_as_shim() {
        return code;
    }
    let Program { args, nats } = Program::parse();
    pillion_workload::run(&nats, args)
}
