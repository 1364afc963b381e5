fn main() -> std::process::ExitCode {
    let about = "Keeps one resource on many nodes, and changes it a few nodes at a time";
    let (nats, args) = pillion_runtime::parse_program("pillion-rollout", about);
    pillion_rollout::run(&nats, &args)
}
