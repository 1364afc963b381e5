use clap::Parser;

/// A small CSI plugin whose volumes are directories
#[derive(Parser)]
#[command(name = "pillion-csi-dir", version)]
struct Program {
    #[command(flatten)]
    args: pillion_csi_dir::Args,
}

fn main() -> std::process::ExitCode {
    pillion_csi_dir::run(Program::parse().args)
}
