//! The pause container, whose network namespace a group's Docker tasks join.
//!
//! Its image is made here, so there is none to pull, and none for the wrong processor.

use std::io;

use bollard::models::{ContainerCreateBody, HostConfig};
use bollard::query_parameters::CreateImageOptions;
use futures::TryStreamExt;
use pillion_schemas::{Fault, Reason};

use super::PAUSE;
use super::docker::{DockerDriver, labels};
use crate::faults::driver_error;
use crate::group::Group;

const IMAGE: &str = "pillion-network:1";
const PROGRAM: &str = "/hold";

impl DockerDriver {
    /// Starts the group's pause container, and returns its process id.
    pub(crate) async fn start_pause(&self, group: &Group) -> Result<i64, Fault> {
        self.import_pause_image().await?;
        let host = HostConfig {
            network_mode: Some("none".into()),
            cap_drop: Some(vec!["ALL".into()]),
            readonly_rootfs: Some(true),
            ..Default::default()
        };
        let definition = ContainerCreateBody {
            image: Some(IMAGE.into()),
            cmd: Some(vec![PROGRAM.into()]),
            user: Some("65534:65534".into()),
            stop_signal: Some("SIGKILL".into()),
            labels: Some(labels(group, PAUSE, "")),
            host_config: Some(host),
            ..Default::default()
        };
        let name = group.container(PAUSE);
        self.create(&name, definition).await?;
        self.call(|docker| docker.start_container(&name, None)).await?;
        match self.call(|docker| docker.inspect_container(&name, None)).await?.state.and_then(|state| state.pid) {
            Some(pid @ 1..) => Ok(pid),
            _ => Err(driver_error(format!("the container {name} ended at once"))),
        }
    }

    async fn import_pause_image(&self) -> Result<(), Fault> {
        let _guard = self.import_lock.lock().await;
        if self.has(IMAGE).await? {
            return Ok(());
        }
        let layer = layer().map_err(|error| Fault::stalled(Reason::Unsupported, error.to_string()))?;
        let body = Some(bollard::body_full(layer.into()));
        let options = CreateImageOptions { from_src: Some("-".into()), repo: Some(IMAGE.into()), ..Default::default() };
        self.call(|docker| docker.create_image(Some(options), body, None).try_for_each(async |_| Ok(()))).await
    }
}

/// Returns the ELF machine, and code that sleeps for ever.
fn code(architecture: &str) -> Option<(u16, Vec<u8>)> {
    match architecture {
        // again: mov eax, 34 (pause); syscall; jmp again
        "x86_64" => Some((62, vec![0xb8, 34, 0, 0, 0, 0x0f, 0x05, 0xeb, 0xf7])),
        // again: mov x0, #0; mov x1, #0; mov x2, #0; mov x3, #0; mov x8, #73 (ppoll); svc #0; b again
        "aarch64" => {
            let words = [0xd280_0000, 0xd280_0001, 0xd280_0002, 0xd280_0003, 0xd280_0928, 0xd400_0001, 0x17ff_fffa];
            Some((183, words.map(u32::to_le_bytes).concat()))
        }
        _ => None,
    }
}

/// The program is a 64-bit ELF file with one segment, which holds the whole file.
fn program(architecture: &str) -> Option<Vec<u8>> {
    const BASE: u64 = 0x40_0000;
    const HEADER: u16 = 64;
    const SEGMENT: u16 = 56;
    let (machine, code) = code(architecture)?;
    let start = u64::from(HEADER + SEGMENT);
    let (size, mut file) = (start + code.len() as u64, b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec());
    // The header names an executable of version 1, its entry point and its list of segments, with no flags or sections.
    file.extend([2, machine, 1, 0].map(u16::to_le_bytes).concat());
    file.extend([BASE + start, HEADER.into(), 0].map(u64::to_le_bytes).concat());
    file.extend([0, 0, HEADER, SEGMENT, 1, 0, 0, 0].map(u16::to_le_bytes).concat());
    // The segment is to be loaded, readable and executable.
    file.extend([1, 5].map(u32::to_le_bytes).concat());
    file.extend([0, BASE, BASE, size, size, 0x1_0000].map(u64::to_le_bytes).concat());
    file.extend(code);
    Some(file)
}

fn layer() -> io::Result<Vec<u8>> {
    let program = program(std::env::consts::ARCH)
        .ok_or_else(|| io::Error::other("Docker tasks in a group's network need amd64 or arm64"))?;
    let (mut header, mut layer) = (tar::Header::new_gnu(), tar::Builder::new(Vec::new()));
    header.set_mode(0o555);
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(program.len() as u64);
    layer.append_data(&mut header, &PROGRAM[1..], &program[..])?;
    layer.into_inner()
}

#[cfg(test)]
mod tests {
    use pillion_schemas::kinds::Platform;

    use super::*;

    #[test]
    fn each_program_is_for_its_processor_and_its_code_is_at_its_entry_point() {
        for (architecture, name) in [("x86_64", "amd64"), ("aarch64", "arm64")] {
            let file = program(architecture).unwrap();
            assert_eq!(Platform::architecture_of_elf(&file), Some(name));
            assert_eq!(&file[usize::from(file[24])..], code(architecture).unwrap().1);
        }
    }
}
