//! Runs Docker's command line.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, ensure};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

/// Runs a command and returns its standard output. If it fails, the error holds its standard error.
pub async fn output_of(command: &mut Command, input: &[u8]) -> anyhow::Result<String> {
    let name = command.as_std().get_program().display().to_string();
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn().with_context(|| format!("cannot run {name}"))?;
    if let Some(mut stdin) = child.stdin.take() {
        // If it ends without reading, its exit code says why.
        let _ = stdin.write_all(input).await;
    }
    let output = child.wait_with_output().await?;
    ensure!(output.status.success(), "{name} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).trim().into())
}

pub async fn docker(arguments: &[impl AsRef<OsStr>]) -> anyhow::Result<String> {
    output_of(Command::new("docker").args(arguments), b"").await
}

/// Chooses the compose plugin if there is one, and else the older program.
pub(crate) fn compose() -> std::process::Command {
    let version = std::process::Command::new("docker").args(["compose", "version"]).output();
    let has_plugin = version.is_ok_and(|output| output.status.success());
    let mut compose = std::process::Command::new(if has_plugin { "docker" } else { "docker-compose" });
    compose.args(has_plugin.then_some("compose"));
    compose
}

/// Makes an image of a program on this machine, with the libraries that it loads, unless there is one.
///
/// It runs as `name`, as the user 65532, who owns `/data`.
pub async fn import(image: &str, name: &str, program: impl FnOnce() -> anyhow::Result<PathBuf>) -> anyhow::Result<()> {
    if docker(&["image", "inspect", image]).await.is_ok() {
        return Ok(());
    }
    let program = program()?;
    let mut files = tar::Builder::new(Vec::new());
    files.append_path_with_name(&program, Path::new("usr/bin").join(name))?;
    // ldd fails for a static program, which needs none.
    let libraries = output_of(Command::new("ldd").arg(&program), b"").await.unwrap_or_default();
    for library in libraries.split_whitespace().filter(|word| word.starts_with('/')) {
        files.append_path_with_name(library, &library[1..])?;
    }
    for (directory, owner) in [("usr", 0), ("usr/bin", 0), ("lib", 0), ("lib64", 0), ("data", 65532)] {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(tar::EntryType::Directory);
        header.set_mode(0o755);
        header.set_uid(owner);
        header.set_gid(owner);
        header.set_size(0);
        files.append_data(&mut header, directory, std::io::empty())?;
    }
    let mut command = Command::new("docker");
    command.args(["import", "--change", "USER 65532:65532", "--change", "ENV PATH=/usr/bin", "--change"]);
    command.args([&format!("ENTRYPOINT [\"{name}\"]"), "-", image]);
    output_of(&mut command, &files.into_inner()?).await.map(drop)
}
