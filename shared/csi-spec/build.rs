const WITH_SECRETS: &str = "Attach Detach Stage Publish Validate NewVolume Expand Destroy NodeExpand";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto/csi.proto");
    tonic_prost_build::configure()
        .build_transport(false)
        .generate_default_stubs(true)
        .btree_map(".")
        // A derived `Debug` would print their secrets.
        .skip_debug(WITH_SECRETS.split(' ').map(|message| format!(".csi.v1.{message}")))
        .compile_fds(protox::compile(["csi.proto"], ["proto"])?)?;
    Ok(())
}
