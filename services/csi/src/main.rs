fn main() -> std::process::ExitCode {
    let about = "Publishes and unpublishes CSI volumes, retrying until done";
    let (nats, args) = pillion_runtime::parse_program("pillion-csi", about);
    pillion_csi::run(&nats, args)
}
