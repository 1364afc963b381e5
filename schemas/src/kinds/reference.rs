//! An image's name: `[host[:port]/]path[:tag][@digest]`. Each part is safe in a URL.

use std::fmt;
use std::str::FromStr;

use crate::Invalid;
use crate::key::checked_string;

checked_string!(
    /// `sha256:` and 64 hex digits.
    Digest,
    |text| {
        let hex = text.strip_prefix("sha256:").filter(|hex| hex.len() == 64);
        let valid = hex.is_some_and(|hex| hex.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f')));
        Invalid::unless(valid, || "a digest is `sha256:` and 64 hex digits in lower case".into())
    }
);

impl Digest {
    pub fn hex(&self) -> &str {
        self.0.trim_start_matches("sha256:")
    }
}

/// It always has its registry's host, since podman will not pull a short name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Reference {
    pub host: String,
    pub path: String,
    pub tag: Option<String>,
    /// With a digest, the tag is only a label.
    pub digest: Option<Digest>,
}

impl Reference {
    pub const DOCKER_HUB: &'static str = "docker.io";

    /// Returns the digest or tag to ask the registry for.
    pub fn version(&self) -> &str {
        self.digest.as_ref().map(Digest::as_str).or(self.tag.as_deref()).unwrap_or("latest")
    }

    /// Reads a host, with or without a port, and gives the one name that it goes by here.
    pub fn parse_host(text: &str) -> Result<String, Invalid> {
        let (name, port) = text.rsplit_once(':').filter(|(_, port)| !port.contains(']')).unwrap_or((text, "1"));
        let is_v6 = name
            .strip_prefix('[')
            .and_then(|name| name.strip_suffix(']'))
            .is_some_and(|ip| ip.parse::<std::net::Ipv6Addr>().is_ok());
        let is_name = name
            .split('.')
            .all(|label| !label.is_empty() && label.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-'));
        let has_port = port.bytes().all(|b| b.is_ascii_digit()) && port.parse::<u16>().is_ok();
        Invalid::unless((is_v6 || is_name) && has_port, || {
            "a registry is HOST or HOST:PORT, with no scheme or credentials".into()
        })?;
        Ok(match text.to_lowercase() {
            hub if matches!(hub.as_str(), "index.docker.io" | "registry-1.docker.io") => Self::DOCKER_HUB.into(),
            other => other,
        })
    }
}

/// No error quotes the text: what is refused here may be a URL with a password.
impl FromStr for Reference {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let bare = text.len() <= 512
            && !text.contains("//")
            && text.split_once('@').is_none_or(|(_, digest)| !digest.contains('/'));
        Invalid::unless(bare, || {
            "expected an image's name, as in `host/path:tag`, with no scheme or credentials".into()
        })?;
        let (name, digest) = text.split_once('@').map_or((text, None), |(name, digest)| (name, Some(digest)));
        let (host, rest) = match name.split_once('/') {
            Some((first, rest)) if first.contains(['.', ':']) || first == "localhost" => {
                (Self::parse_host(first)?, rest)
            }
            _ => (Self::DOCKER_HUB.into(), name),
        };
        let (path, tag) = rest.split_once(':').map_or((rest, None), |(path, tag)| (path, Some(tag)));

        let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
        let part = |part: &str| {
            let joiner = |run: &str| matches!(run, "." | "_" | "__") || run.bytes().all(|b| b == b'-');
            part.starts_with(plain) && part.ends_with(plain) && part.split(plain).all(joiner)
        };
        Invalid::unless(path.split('/').all(part), || {
            "an image's path is lower-case letters and digits, joined by `/`, `.`, `_` or `-`".into()
        })?;
        let valid_tag = |tag: &str| {
            (1..=128).contains(&tag.len())
                && !tag.starts_with(['.', '-'])
                && tag.bytes().all(|b| b.is_ascii_alphanumeric() || b"_.-".contains(&b))
        };
        Invalid::unless(tag.is_none_or(valid_tag), || {
            "a tag is up to 128 letters, digits, `_`, `.` and `-`, and starts with neither of the last two".into()
        })?;
        let path =
            if host == Self::DOCKER_HUB && !path.contains('/') { format!("library/{path}") } else { path.into() };
        // So that it can be read again with any tag and digest.
        Invalid::unless(host.len() + 1 + path.len() <= 255, || {
            "an image's host and path are at most 255 bytes".into()
        })?;
        Ok(Self {
            path,
            host,
            tag: tag.or(digest.is_none().then_some("latest")).map(Into::into),
            digest: digest.map(str::parse).transpose()?,
        })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.host, self.path)?;
        self.tag.iter().try_for_each(|tag| write!(f, ":{tag}"))?;
        self.digest.iter().try_for_each(|digest| write!(f, "@{digest}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_gets_its_host_and_tag() {
        let digest = format!("sha256:{}", "a".repeat(64));
        for (short, full) in [
            ("envoy", "docker.io/library/envoy:latest"),
            ("envoyproxy/envoy:v1.22.2", "docker.io/envoyproxy/envoy:v1.22.2"),
            ("index.docker.io/a/b__c--d", "docker.io/a/b__c--d:latest"),
            ("localhost/e:1", "localhost/e:1"),
            ("[::1]:5000/e", "[::1]:5000/e:latest"),
            (&format!("Hub.test:5000/e@{digest}"), &format!("hub.test:5000/e@{digest}")),
        ] {
            assert_eq!(short.parse::<Reference>().unwrap().to_string(), full);
        }
    }

    #[test]
    fn the_longest_name_can_be_read_again_once_it_is_pinned() {
        let longest = (1..600).rev().find_map(|length| "a".repeat(length).parse::<Reference>().ok()).unwrap();
        let digest = format!("sha256:{}", "a".repeat(64)).parse().ok();
        let pinned = Reference { tag: Some("t".repeat(128)), digest, ..longest };
        assert_eq!(pinned.to_string().parse(), Ok(pinned));
    }

    #[test]
    fn what_could_bend_a_url_is_refused() {
        for bad in [
            "",
            "Envoy",
            "h.test/../e",
            "h.test/e:a?b",
            "h.test:x/e",
            "https://h.test/e",
            "me:pw@h.test/e",
            "e@sha256:ab",
            "a/é",
            "e:",
        ] {
            assert!(bad.parse::<Reference>().is_err(), "{bad}");
        }
    }
}
