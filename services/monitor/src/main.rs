fn main() -> std::process::ExitCode {
    let about = "Gives Prometheus what is stuck or about to expire, in the whole fleet";
    let (nats, args) = pillion_runtime::parse_program("pillion-monitor", about);
    pillion_monitor::run(&nats, &args)
}
