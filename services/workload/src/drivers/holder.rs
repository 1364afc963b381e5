//! The image of the container that holds a group's network. It is made here, so there is none to pull, and none for the wrong processor.

use std::io;

pub(super) const IMAGE: &str = "pillion-network:1";
pub(super) const PROGRAM: &str = "/hold";

/// The ELF machine, and code that sleeps for ever.
fn code(architecture: &str) -> Option<(u16, &'static [u8])> {
    match architecture {
        // again: mov eax, 34 (pause); syscall; jmp again
        "x86_64" => Some((62, &[0xb8, 34, 0, 0, 0, 0x0f, 0x05, 0xeb, 0xf7])),
        // again: mov x0, #0; mov x1, #0; mov x2, #0; mov x3, #0; mov x8, #73 (ppoll); svc #0; b again
        "aarch64" => Some((
            183,
            &[
                0, 0, 0x80, 0xd2, 1, 0, 0x80, 0xd2, 2, 0, 0x80, 0xd2, 3, 0, 0x80, 0xd2, 0x28, 0x09, 0x80, 0xd2, 1, 0,
                0, 0xd4, 0xfa, 0xff, 0xff, 0x17,
            ],
        )),
        _ => None,
    }
}

/// A 64-bit ELF file with one segment, which holds the whole file.
fn program(architecture: &str) -> Option<Vec<u8>> {
    const BASE: u64 = 0x40_0000;
    const HEADER: u16 = 64;
    const SEGMENT: u16 = 56;
    let (machine, code) = code(architecture)?;
    let start = u64::from(HEADER + SEGMENT);
    let (size, mut file) = (start + code.len() as u64, b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec());
    // An executable of version 1; its entry point, and where its segments are listed; no flags, and no sections.
    file.extend([2, machine, 1, 0].map(u16::to_le_bytes).concat());
    file.extend([BASE + start, HEADER.into(), 0].map(u64::to_le_bytes).concat());
    file.extend([0, 0, HEADER, SEGMENT, 1, 0, 0, 0].map(u16::to_le_bytes).concat());
    // To be loaded, readable and executable.
    file.extend([1, 5].map(u32::to_le_bytes).concat());
    file.extend([0, BASE, BASE, size, size, 0x1_0000].map(u64::to_le_bytes).concat());
    file.extend(code);
    Some(file)
}

/// The image's one layer.
pub(super) fn layer() -> io::Result<Vec<u8>> {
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
