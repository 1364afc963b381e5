//! Reaching the JetStream of another domain, as a client of a leaf node must.
//!
//! A leaf connection carries neither `$JS.API.>` nor `$KV.>`. Both have a second form that names the domain, which the
//! servers of that domain map back before they check permissions.

/// Reads `--js-domain`. An empty one is none.
pub(crate) fn parse(text: &str) -> Result<String, &'static str> {
    let is_one_token = !text.contains(|c: char| c.is_whitespace() || ".*>".contains(c));
    is_one_token.then(|| text.into()).ok_or("expected a name with no space, `.`, `*` or `>`")
}

/// Gives the form of `subject` that reaches `domain`. Subjects that are not JetStream's own have only one form.
pub(crate) fn qualify(domain: Option<&str>, subject: String) -> String {
    match (domain, subject.strip_prefix("$JS.API.")) {
        (Some(domain), Some(call)) => format!("$JS.{domain}.API.{call}"),
        (Some(domain), None) if subject.starts_with("$KV.") => format!("$JS.{domain}.API.{subject}"),
        _ => subject,
    }
}

/// Gives `subject` as the servers of its domain see it.
pub(crate) fn unqualify(subject: &str) -> String {
    match Vec::from_iter(subject.splitn(4, '.'))[..] {
        ["$JS", _, "API", key] if key.starts_with("$KV.") => key.into(),
        ["$JS", _, "API", call] => format!("$JS.API.{call}"),
        _ => subject.into(),
    }
}
