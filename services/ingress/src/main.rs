fn main() -> std::process::ExitCode {
    let about = "Keeps Consul's ingress-gateway entries as declared";
    let (nats, args) = pillion_runtime::parse_program("pillion-ingress", about);
    pillion_ingress::run(&nats, args)
}
