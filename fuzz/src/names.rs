//! Fuzzes the short texts inside messages, flags, statuses and headers.

use std::fmt::{Debug, Display};
use std::str::FromStr;

use pillion_oci::fuzzing::Challenge;
use pillion_schemas::kinds::image::{Template, Version};
use pillion_schemas::kinds::proxy::{Bind, XdsAddress};
use pillion_schemas::kinds::workload::{Label, Mode, PortRef, Span};
use pillion_schemas::kinds::{ConsulName, Digest, Platform, Reference};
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
        field::<Bind>,
        field::<ConsulName>,
        field::<Digest>,
        field::<Label>,
        field::<Mode>,
        field::<Platform>,
        field::<PortRef>,
        field::<SecretName>,
        field::<Span>,
        field::<Template>,
        field::<Timestamp>,
        field::<Version>,
        field::<XdsAddress>,
    ];
    fields.iter().for_each(|check| check(text));
    challenge(text);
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
