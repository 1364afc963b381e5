//! Takes from a PEM file only what is asked for. Such files often hold a key beside their certificates.

/// Returns the whole blocks whose labels are `wanted`, with nothing that stands around them.
fn blocks(text: &str, wanted: impl Fn(&str) -> bool) -> Vec<String> {
    let (mut all, mut open) = (Vec::new(), None::<String>);
    for line in text.lines().map(str::trim) {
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
        for file in [file.replace('\n', "\r\n"), file] {
            assert_eq!((certificates(&file), &private_key(&file)), (certificate.repeat(2), &key));
        }
    }
}
