fn main() -> std::process::ExitCode {
    let about = "Makes, grows, mounts and releases CSI volumes";
    let (nats, args) = pillion_runtime::parse_program("pillion-csi", about);
    pillion_csi::run(&nats, args)
}
