/// With 100,000 resources, glibc's allocator would take a fifth of a restart.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    let about = "Picks the Envoy image that a Consul agent supports";
    let (nats, args) = pillion_runtime::parse_program("pillion-resolver", about);
    pillion_resolver::run(&nats, args)
}
