//! The platform whose programs this node runs.
//!
//! The kernel's word will not do: a 32-bit Raspberry Pi OS on a 64-bit kernel says `aarch64`, and its
//! container engine pulls 32-bit images. Nor will this binary's, which may be static and of either width.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use pillion_schemas::kinds::Platform;
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

pub(super) fn detect(root: &Path) -> Option<Platform> {
    // With no shell, this is a bare container, and its engine chose this very binary for the host.
    let programs = ["bin/sh", "usr/bin/env"].into_iter().filter_map(|path| open_inside(root, path));
    let architecture = programs.chain(File::open("/proc/self/exe")).find_map(architecture_of)?;
    platform(architecture, &rustix::system::uname().machine().to_string_lossy())
}

/// An absolute link must lead to the host's file, and not to the container's.
fn open_inside(root: &Path, path: &str) -> Option<File> {
    let inside =
        openat2(File::open(root).ok()?, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::IN_ROOT);
    // Kernels before 5.6 lack the call.
    inside.map(File::from).or_else(|_| File::open(root.join(path))).ok()
}

fn architecture_of(mut program: File) -> Option<&'static str> {
    let mut header = [0; Platform::ELF_HEADER];
    program.read_exact(&mut header).ok()?;
    Platform::architecture_of_elf(&header)
}

fn platform(architecture: &str, kernel: &str) -> Option<Platform> {
    let variant = match architecture {
        "unknown" => return None,
        "arm" if kernel.starts_with("armv5") => "/v5",
        "arm" if kernel.starts_with("armv6") => "/v6",
        "arm" => "/v7",
        _ => "",
    };
    format!("linux/{architecture}{variant}").parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_system_decides_and_the_kernel_gives_only_the_variant() {
        let cases = [
            ("arm", "aarch64", "linux/arm/v7"),
            ("arm", "armv6l", "linux/arm/v6"),
            ("386", "x86_64", "linux/386"),
            ("arm64", "aarch64", "linux/arm64"),
        ];
        for (architecture, kernel, wanted) in cases {
            assert_eq!(platform(architecture, kernel).unwrap().as_str(), wanted);
        }
    }

    #[test]
    fn a_32_bit_shell_behind_an_absolute_link_is_found_on_this_kernel() {
        let root = tempfile::tempdir().unwrap();
        std::fs::create_dir(root.path().join("bin")).unwrap();
        std::fs::write(root.path().join("bin/dash"), b"\x7fELF\x01\x01\x01\0\0\0\0\0\0\0\0\0\x02\0\x28\0").unwrap();
        std::os::unix::fs::symlink("/bin/dash", root.path().join("bin/sh")).unwrap();
        assert!(detect(root.path()).unwrap().as_str().starts_with("linux/arm/v"));
    }
}
