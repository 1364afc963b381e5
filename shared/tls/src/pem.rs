//! Takes from a PEM file only what is asked for. Such files often hold a key beside their certificates.

use std::path::Path;
use std::{fs, io};

use pillion_sys::text;

/// Returns the whole blocks whose labels are `wanted`, with nothing that stands around them.
fn blocks(text: &str, wanted: impl Fn(&str) -> bool) -> Vec<String> {
    let (mut all, mut open) = (Vec::new(), None::<String>);
    // Joining files with `cat` puts two blocks on one line if the first lacks its last newline, and keeps each BOM.
    let text = text.replace("----------BEGIN ", "-----\n-----BEGIN ");
    for line in text.split(['\r', '\n', '\u{feff}']).map(str::trim).filter(|line| !line.is_empty()) {
        if let Some(label) = line.strip_prefix("-----BEGIN ") {
            open = wanted(label.trim_end_matches('-')).then(String::new);
        }
        if let Some(block) = &mut open {
            block.extend([line, "\n"]);
        }
        if line.starts_with("-----END ") {
            all.extend(open.take());
        }
    }
    all
}

pub fn certificates(text: &str) -> String {
    blocks(text, |label| label == "CERTIFICATE").concat()
}

/// Reads the certificates of a file, or of every file in a directory that can be read.
pub fn read_certificates(path: &Path) -> io::Result<String> {
    // What stands around the blocks may be in any encoding.
    let read = |path: &Path| fs::read(path).map(|bytes| certificates(&text::decode_lossy(&bytes)));
    if !path.is_dir() {
        return read(path);
    }
    let mut paths = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths.iter().filter_map(|path| read(path).ok()).collect())
}

/// Returns the first key, which is the one that a TLS library uses.
pub fn private_key(text: &str) -> String {
    blocks(text, |label| label.ends_with("PRIVATE KEY")).into_iter().next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_block_is_taken_alone_and_one_that_is_cut_short_takes_nothing_with_it() {
        let block = |label: &str, body: &str| format!("-----BEGIN {label}-----\n{body}\n-----END {label}-----\n");
        let (certificate, key) = (block("CERTIFICATE", "public"), block("EC PRIVATE KEY", "first"));
        let other_key = block("PRIVATE KEY", "second");
        let file = format!("password\n-----BEGIN CERTIFICATE-----\n{key}{certificate}{other_key}{certificate}");
        for file in [file.replace('\n', "\r\n"), file.replace('\n', "\r"), file.replace('\n', " \n\n  "), file] {
            assert_eq!((certificates(&file), &private_key(&file)), (certificate.repeat(2), &key));
        }
    }

    #[test]
    fn files_that_were_joined_keep_every_certificate() {
        let certificate = "-----BEGIN CERTIFICATE-----\npublic\n-----END CERTIFICATE-----";
        for joint in ["", "\u{feff}", "\n\u{feff}"] {
            assert_eq!(certificates(&[certificate; 2].join(joint)), format!("{certificate}\n").repeat(2));
        }
    }

    #[test]
    fn a_file_is_read_as_it_was_saved_both_alone_and_in_a_directory() {
        let certificate = "-----BEGIN CERTIFICATE-----\npublic\n-----END CERTIFICATE-----\n";
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("ca.pem");
        for start in [&b"\xef\xbb\xbf"[..], b"# B\xfcro\n"] {
            fs::write(&file, [start, certificate.as_bytes()].concat()).unwrap();
            for path in [&file, directory.path()] {
                assert_eq!(read_certificates(path).unwrap(), certificate);
            }
        }
    }
}
