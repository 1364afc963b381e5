//! Reads a registry's refusal: what it says, and when to come back. It does no I/O.

use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use pillion_schemas::kinds::Reference;
use pillion_schemas::text::{is_printable, one_line};
use reqwest::StatusCode;
use reqwest::header::{DATE, HeaderMap, RETRY_AFTER};
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;

const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
/// This many bytes of a registry's words leave room for the rest of a status's message.
const MAX_WORDS: usize = 160;
/// This many bytes in a row count as a secret's, since a server may repeat a secret shortened or escaped.
const SECRET_RUN: usize = 8;

/// Returns how long the registry asks to be left alone.
pub(crate) fn pause(status: StatusCode, headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    if !matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE) {
        return None;
    }
    let text = |name| headers.get(name)?.to_str().ok();
    let date = |name| httpdate::parse_http_date(text(name)?).ok();
    let pause = match text(RETRY_AFTER)?.parse() {
        Ok(seconds) => Duration::from_secs(seconds),
        // The date is by the registry's clock, which may be far from ours.
        Err(_) => date(RETRY_AFTER)?.duration_since(date(DATE).unwrap_or(now)).ok()?,
    };
    Some(pause.min(LONGEST_PAUSE))
}

/// Says whether to follow a HEAD that failed with a GET. Some servers refuse only HEAD, and only a GET's answer can
/// hold an explanation. A registry that lacks the image or wants fewer requests has said enough.
pub(crate) fn is_worth_a_get(status: StatusCode, headers: &HeaderMap) -> bool {
    let is_plain = matches!(status, StatusCode::NOT_FOUND | StatusCode::TOO_MANY_REQUESTS);
    let is_resting = status == StatusCode::SERVICE_UNAVAILABLE && headers.contains_key(RETRY_AFTER);
    !(status.is_success() || is_plain || is_resting)
}

/// Words a refusal. A helper's failure comes before the registry's explanation, since a long message loses its end.
pub(crate) fn describe(
    image: &Reference,
    status: StatusCode,
    explanation: Option<String>,
    helper_failure: Option<&str>,
) -> String {
    let Reference { host, path, .. } = image;
    let is_denied = matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN);
    let mut parts = vec![match status {
        _ if is_denied => format!("{host} refuses access to {path}"),
        StatusCode::TOO_MANY_REQUESTS => format!("{host} is limiting requests"),
        _ => format!("{host} answered {status}"),
    }];
    // A login also raises a rate limit.
    parts.extend(helper_failure.filter(|_| status.is_client_error()).map(String::from));
    parts.extend(explanation.map(|words| format!("the registry says: {words}")));
    if is_denied && helper_failure.is_none() {
        parts.push("check the name, and the credentials in Docker's config.json".into());
    }
    parts.join("; ")
}

/// Returns the explanation in a refusal's body, as one short line that holds none of the secrets.
pub fn explanation(body: &[u8], secrets: &[SecretString]) -> Option<String> {
    let text = match serde_json::from_slice(body) {
        Ok(json) => words_in(&json),
        // A page of HTML or XML is mostly markup, and JSON that was cut short is no better.
        Err(_) => str::from_utf8(body).ok().filter(|text| !text.trim_start().starts_with(['<', '{']))?.into(),
    };
    let line = one_line(&without_secrets(&visible(&text), secrets), MAX_WORDS);
    (!line.is_empty()).then_some(line)
}

/// Registries send a list of `errors`. Token services and gateways send a single object, with fields of their own.
fn words_in(json: &Value) -> String {
    let describe = |error: &Value| {
        let first_of =
            |names: &[&str]| names.iter().find_map(|name| error[name].as_str().filter(|text| !text.is_empty()));
        let summary = error.as_str().or_else(|| first_of(&["message", "error_description", "error", "code"]));
        Vec::from_iter(summary.into_iter().chain(first_of(&["detail", "details"]))).join(": ")
    };
    let errors = json["errors"].as_array().map_or(std::slice::from_ref(json), Vec::as_slice);
    Vec::from_iter(errors.iter().map(describe).filter(|words| !words.is_empty())).join("; ")
}

/// Folds the text onto one line, without the characters that could steer a terminal.
fn visible(text: &str) -> String {
    one_line(&text.replace(|c| !is_printable(c), " "), usize::MAX)
}

/// Replaces every word that overlaps a secret. The text is cut only after this, so that no half of a secret is left.
fn without_secrets(line: &str, secrets: &[SecretString]) -> String {
    let mut is_secret = vec![false; line.len()];
    for secret in secrets.iter().map(|secret| visible(secret.expose_secret())).filter(|secret| !secret.is_empty()) {
        let width = secret.len().min(SECRET_RUN);
        let runs: HashSet<&[u8]> = secret.as_bytes().windows(width).collect();
        for (at, _) in line.as_bytes().windows(width).enumerate().filter(|(_, run)| runs.contains(run)) {
            is_secret[at..at + width].fill(true);
        }
    }
    let (mut shown, mut at) = (Vec::new(), 0);
    for word in line.split(' ') {
        shown.push(if is_secret[at..at + word.len()].contains(&true) { "***" } else { word });
        at += word.len() + 1;
    }
    shown.join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_is_seconds_or_a_date_by_the_registrys_clock() {
        let now = httpdate::parse_http_date("Sun, 06 Nov 1994 08:49:00 GMT").unwrap();
        let seconds = |status, retry_after: &str, date: Option<&str>| {
            let mut headers = HeaderMap::from_iter([(RETRY_AFTER, retry_after.parse().unwrap())]);
            headers.extend(date.map(|date| (DATE, date.parse().unwrap())));
            pause(StatusCode::from_u16(status).unwrap(), &headers, now).map(|pause| pause.as_secs())
        };
        for later in
            ["37", "Sun, 06 Nov 1994 08:49:37 GMT", "Sunday, 06-Nov-94 08:49:37 GMT", "Sun Nov  6 08:49:37 1994"]
        {
            assert_eq!(
                [429, 503, 403].map(|status| seconds(status, later, None)),
                [Some(37), Some(37), None],
                "{later}"
            );
        }
        let far = "Mon, 07 Nov 1994 08:00:30 GMT";
        assert_eq!(seconds(429, far, Some("Mon, 07 Nov 1994 08:00:00 GMT")), Some(30));
        assert_eq!(seconds(429, far, None), Some(3600));
        assert_eq!(["Sun, 06 Nov 1994 08:48:00 GMT", "soon"].map(|text| seconds(429, text, None)), [None, None]);
    }

    #[test]
    fn an_explanation_is_taken_from_json_or_plain_text() {
        for (body, wanted) in [
            (
                r#"{"errors": [{"code": "DENIED", "message": "no", "detail": "pay"}, {"code": "X", "detail": [1]}]}"#,
                Some("no: pay; X"),
            ),
            (r#"{"details": "incorrect username or password"}"#, Some("incorrect username or password")),
            (r#"{"error": "invalid_grant", "error_description": "expired"}"#, Some("expired")),
            (r#"{"errors": ["blocked"], "token": "t"}"#, Some("blocked")),
            ("down\r\n\tfor \u{202e}\x1b[0mrepairs\n", Some("down for [0mrepairs")),
            ("\n<html>Forbidden</html>", None),
            (r#"{"token": "t"}"#, None),
            (r#"{"token": "t"#, None),
            ("", None),
        ] {
            assert_eq!(explanation(body.as_bytes(), &[]).as_deref(), wanted, "{body}");
        }
        assert_eq!(explanation(&[b'a'; 1000], &[]).unwrap().len(), MAX_WORDS);
    }

    #[test]
    fn a_secret_is_hidden_whether_whole_or_shortened_or_escaped() {
        let secrets = ["p w", "", "0123456789/abcdefghij"].map(SecretString::from);
        let shown = |body: &str| explanation(body.as_bytes(), &secrets).unwrap();
        assert_eq!(shown("(p\nw) is wrong"), "*** *** is wrong");
        assert_eq!(shown("token=012345678... or 0123456789%2Fabcdefghij expired"), "*** or *** expired");
        let padding = "x".repeat(MAX_WORDS - 8);
        assert_eq!(shown(&format!("{padding} 0123456789/abcdefghij")), format!("{padding} ***"));
    }
}
