fn main() -> std::process::ExitCode {
    let about = "Pins verified Envoy images on the nodes of an unmodified Nomad";
    let (nats, args) = pillion_runtime::parse_program("pillion-nomad", about);
    pillion_nomad::run(&nats, args)
}
