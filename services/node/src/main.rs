fn main() -> std::process::ExitCode {
    let about = "Reports this node's facts and metrics";
    let (nats, args) = pillion_runtime::parse_program("pillion-node", about);
    pillion_node::run(&nats, args)
}
