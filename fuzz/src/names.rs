//! Fuzzes the short texts inside messages, flags, statuses and headers.

use std::fmt::{Debug, Display};
use std::str::FromStr;

use clap::Parser;
use pillion_client::LabelSelector;
use pillion_oci::fuzzing::Challenge;
use pillion_schemas::kinds::image::{Template, Version};
use pillion_schemas::kinds::proxy::{Bind, XdsAddress};
use pillion_schemas::kinds::rollout::Batch;
use pillion_schemas::kinds::workload::{Label, Mode, PortRef, Span};
use pillion_schemas::kinds::{ConsulName, Digest, Platform, Reference, Size, TenancyName};
use pillion_schemas::{Invalid, Key, SecretName, Timestamp, decode, text};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::assertions::assert_one_line;

pub(crate) fn name(bytes: &[u8]) {
    let Ok(text) = str::from_utf8(bytes) else { return };
    printed::<Key>(text);
    if let Some(image) = printed::<Reference>(text) {
        Version::in_tag(&image);
        // The resolver pins an image by adding a digest.
        let digest = format!("sha256:{}", "0".repeat(64)).parse().ok();
        printed::<Reference>(&Reference { digest, ..image }.to_string()).unwrap();
    }
    let fields = [
        field::<Batch>,
        field::<Bind>,
        field::<ConsulName>,
        field::<Digest>,
        field::<Label>,
        field::<Mode>,
        field::<Platform>,
        field::<PortRef>,
        field::<SecretName>,
        field::<Size>,
        field::<Span>,
        field::<Template>,
        field::<TenancyName>,
        field::<Timestamp>,
        field::<Version>,
        field::<XdsAddress>,
    ];
    fields.iter().for_each(|check| check(text));
    challenge(text);
    selector(text);
    assert_eq!(text::fill_in(text, |_| None), text);
    assert_one_line(text::quote(text));
}

/// Parses the text as a `WWW-Authenticate` value, and as a value inside one.
fn challenge(text: &str) {
    Challenge::parse(text);
    if text.bytes().all(|byte| matches!(byte, b' '..=b'~') && !matches!(byte, b'"' | b'\\')) {
        let parsed = Challenge::parse(&format!(r#"Bearer scope="{text}", realm="{text}",service="{text}""#));
        assert_eq!(parsed, Some(Challenge::Bearer { realm: text.into(), service: Some(text.into()) }));
    }
}

/// A selector that is accepted never selects everything.
fn selector(text: &str) {
    #[derive(Parser)]
    struct CommandLine {
        #[command(flatten)]
        labels: LabelSelector,
    }
    if let Ok(CommandLine { labels }) = CommandLine::try_parse_from(["get", &format!("--selector={text}")]) {
        assert!(!labels.matches(&Default::default()));
        assert_one_line(labels);
    }
}

/// What is parsed and printed parses to the same.
fn printed<T: FromStr<Err = Invalid> + Display + Debug + PartialEq>(text: &str) -> Option<T> {
    let value: T = text.parse().map_err(assert_one_line).ok()?;
    assert_eq!(value.to_string().parse().as_ref(), Ok(&value));
    Some(value)
}

fn field<T: DeserializeOwned + Serialize + Debug + PartialEq>(text: &str) {
    match decode::typed::<T>(&text.into()) {
        Ok(value) => assert_eq!(decode::typed(&json!(value)), Ok(value)),
        Err(invalid) => assert_one_line(invalid),
    }
}
