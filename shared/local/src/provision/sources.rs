//! Unpacks one package with apt, pip or micromamba.

use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};

use super::{PIP_WHEEL, PYTHON, which};
use crate::process::{last_lines, spawn_dying_with_parent};

const DEBIAN_KEYS: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// `path` says where the program lies among the unpacked files.
pub(super) enum Source {
    Debian { suite: &'static str, package: &'static str, path: &'static str },
    Pip { name: &'static str, requirements: &'static [&'static str], path: &'static str },
    Conda { name: &'static str, specs: &'static [&'static str], path: &'static str },
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Debian { suite, package, .. } => write!(f, "Debian {suite}'s {package}"),
            Self::Pip { requirements, .. } => write!(f, "pip's {}", requirements.join(", ")),
            Self::Conda { specs, .. } => write!(f, "conda-forge's {}", specs.join(", ")),
        }
    }
}

impl Source {
    /// Names the source's directory in the cache. Asking for other packages gives another name.
    pub(super) fn id(&self) -> String {
        let (Self::Debian { package: name, .. } | Self::Pip { name, .. } | Self::Conda { name, .. }) = self;
        format!("{name}-{}", &pillion_sys::sha256(self.to_string().as_bytes())[..8])
    }

    pub(super) fn path(&self) -> &'static str {
        let (Self::Debian { path, .. } | Self::Pip { path, .. } | Self::Conda { path, .. }) = self;
        path
    }

    pub(super) fn unpack(&self, into: &Path, work: &Path, report: impl Fn(&str)) -> anyhow::Result<()> {
        let mut tool = match self {
            Self::Debian { suite, package, .. } => return debian(suite, package, into, work, report),
            Self::Pip { requirements, .. } => {
                let mut pip = pip()?;
                // Only wheels are taken, so that nothing is compiled and no set-up script runs.
                pip.args(["install", "--disable-pip-version-check", "--only-binary=:all:"]);
                pip.arg("--target").arg(into).args(*requirements);
                pip
            }
            Self::Conda { specs, .. } => {
                let tool = ["micromamba", "mamba", "conda"].iter().find_map(|name| which(name.as_ref()).next());
                let mut conda = Command::new(tool.context("micromamba, mamba and conda are not installed")?);
                conda.args(["create", "--yes", "--override-channels", "--channel", "conda-forge"]);
                conda.arg("--prefix").arg(into).args(*specs);
                conda
            }
        };
        report(&format!("downloading {self}"));
        tool.current_dir(work);
        run(tool)
    }
}

fn run(mut command: Command) -> anyhow::Result<()> {
    let name = command.get_program().to_owned();
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
    let child = spawn_dying_with_parent(command).with_context(|| format!("cannot run {}", name.display()))?;
    let output = child.wait_with_output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{} failed:\n{}", name.display(), last_lines(&errors));
    Ok(())
}

fn pip() -> anyhow::Result<Command> {
    let python = PYTHON.find()?;
    let mut pip = Command::new(&python);
    if Command::new(&python).args(["-m", "pip", "--version"]).output().is_ok_and(|output| output.status.success()) {
        pip.args(["-m", "pip"]);
    } else {
        pip.arg(file_in(&PIP_WHEEL.find()?, "whl")?.join("pip"));
    }
    Ok(pip)
}

fn file_in(directory: &Path, extension: &str) -> anyhow::Result<PathBuf> {
    let mut files = fs::read_dir(directory)?.flatten().map(|entry| entry.path());
    let found = files.find(|path| path.extension() == Some(extension.as_ref()));
    found.with_context(|| format!("no .{extension} file was found"))
}

/// Runs apt on a private list of sources, so the package may come from another release than the system's.
fn debian(suite: &str, package: &str, into: &Path, work: &Path, report: impl Fn(&str)) -> anyhow::Result<()> {
    ensure!(which("apt-get".as_ref()).next().is_some(), "apt-get is not installed");
    let listed = fs::read_dir("/etc/apt/sources.list.d").into_iter().flatten().flatten().map(|entry| entry.path());
    let files = std::iter::once("/etc/apt/sources.list".into()).chain(listed);
    let mirror = files.filter_map(|file: PathBuf| fs::read_to_string(file).ok()).find_map(|text| debian_mirror(&text));
    let mirror = mirror.context("apt's sources name no Debian mirror")?;
    fs::write(work.join("sources.list"), format!("deb [signed-by={DEBIAN_KEYS}] {mirror} {suite} main\n"))?;
    for directory in ["empty", "lists/partial", "cache/archives/partial"] {
        fs::create_dir_all(work.join(directory))?;
    }
    // apt reads these after the system's own settings, whose proxies and credentials are wanted but whose hooks are not.
    let settings = "#clear APT::Update::Pre-Invoke;\n#clear APT::Update::Post-Invoke;\n#clear APT::Update::Post-Invoke-Success;\n\
                    Acquire::Languages \"none\";\nAcquire::Retries \"2\";\nAPT::Update::Error-Mode \"any\";\nAPT::Sandbox::User \"root\";\n";
    fs::write(work.join("apt.conf"), settings)?;
    let apt = |arguments: &[&str]| {
        let mut apt = Command::new("apt-get");
        let places = [
            ("Etc::SourceList", "sources.list"),
            ("Etc::SourceParts", "empty"),
            ("State::Lists", "lists"),
            ("Cache", "cache"),
        ];
        for (option, path) in places {
            apt.arg("-o").arg(format!("Dir::{option}={}", work.join(path).display()));
        }
        apt.args(["-c", "apt.conf"]).args(arguments).current_dir(work);
        run(apt)
    };
    report(&format!("reading Debian {suite}'s package list"));
    apt(&["update"])?;
    report(&format!("downloading the package {package}"));
    apt(&["download", package])?;
    let mut extract = Command::new("dpkg-deb");
    extract.arg("--extract").arg(file_in(work, "deb")?).arg(into);
    run(extract)
}

/// Finds the main archive's URL in either of apt's two formats.
fn debian_mirror(sources: &str) -> Option<String> {
    let lines = sources.lines().filter(|line| line.starts_with("deb ") || line.starts_with("URIs:"));
    let is_archive = |url: &&str| {
        // Other vendors' repositories end in `/debian` too, but deeper down.
        let main = url.trim_end_matches('/').ends_with("/debian") && !url.contains("/linux/");
        url.contains("://") && (main || url.ends_with("/mirrors/debian.list"))
    };
    lines.flat_map(str::split_whitespace).find(is_archive).map(Into::into)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mirror_is_found_in_both_formats() {
        let one_line = "# deb http://old.test/debian x main\ndeb http://m.test/debian-security x main\ndeb [arch=amd64] http://m.test/debian/ x main";
        assert_eq!(debian_mirror(one_line).as_deref(), Some("http://m.test/debian/"));
        assert_eq!(
            debian_mirror("Types: deb\nURIs: https://m.test/debian\n").as_deref(),
            Some("https://m.test/debian")
        );
        assert_eq!(
            debian_mirror("deb https://vendor.test/linux/debian x stable\ndeb http://m.test/ubuntu x main"),
            None
        );
    }
}
