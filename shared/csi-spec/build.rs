fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto/csi.proto");
    tonic_prost_build::configure()
        .build_transport(false)
        .generate_default_stubs(true)
        .btree_map(".")
        // A derived `Debug` would print their secrets.
        .skip_debug([".csi.v1.Attach", ".csi.v1.Detach", ".csi.v1.Stage", ".csi.v1.Publish"])
        .compile_fds(protox::compile(["csi.proto"], ["proto"])?)?;
    Ok(())
}
