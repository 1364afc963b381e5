fn main() -> std::process::ExitCode {
    if let Some(code) = pillion_workload::run_as_shim() {
        return code;
    }
    let about = "Runs task groups in a Consul mesh";
    let (nats, args) = pillion_runtime::parse_program("pillion-workload", about);
    pillion_workload::run(&nats, args)
}
