//! Why a resource is not ready, in the words that its status will carry.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Reason;
use crate::text::{LINE_LIMIT, one_line};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fault {
    pub reason: Reason,
    pub severity: Severity,
    message: String,
    hint: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    policy: Option<Box<str>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// It should pass by itself: `reconciling`.
    Passing,
    /// Something is missing that may be on its way, as when two resources are applied together:
    /// `reconciling` for a few seconds, then `stalled`.
    Awaited,
    /// Someone has to act: `stalled`.
    Stalled,
}

impl Fault {
    pub fn passing(reason: Reason, message: impl AsRef<str>) -> Self {
        Self::new(reason, Severity::Passing, message.as_ref())
    }

    pub fn awaited(reason: Reason, message: impl AsRef<str>) -> Self {
        Self::new(reason, Severity::Awaited, message.as_ref())
    }

    pub fn stalled(reason: Reason, message: impl AsRef<str>) -> Self {
        Self::new(reason, Severity::Stalled, message.as_ref())
    }

    fn new(reason: Reason, severity: Severity, message: &str) -> Self {
        Self { reason, severity, message: one_line(message, LINE_LIMIT), hint: None, policy: None }
    }

    /// Puts `prefix` and a colon before the message.
    pub fn with_prefix(self, prefix: &str) -> Self {
        Self { message: one_line(&format!("{prefix}: {}", self.message), LINE_LIMIT), ..self }
    }

    /// Replaces the reason's general fix with one for this very case.
    pub fn with_hint(self, hint: impl AsRef<str>) -> Self {
        Self { hint: Some(one_line(hint.as_ref(), LINE_LIMIT)), ..self }
    }

    /// Adds the Consul ACL rules that would end the fault. Unlike a hint, they are never cut short.
    pub fn with_policy(self, rules: Option<&str>) -> Self {
        Self { policy: rules.map(Into::into), ..self }
    }

    /// Says whether Consul's ACLs said no, to a token that they know or to none.
    pub fn is_denial(&self) -> bool {
        matches!(self.reason, Reason::TokenDenied | Reason::TokenMissing)
    }

    pub fn policy(&self) -> Option<&str> {
        self.policy.as_deref()
    }

    pub fn message(&self) -> &str {
        &self.message
    }

    pub fn hint(&self) -> &str {
        self.hint.as_deref().unwrap_or(self.reason.fix())
    }
}

/// Gives the lines of a policy, unless the hint beside it has them all.
pub fn rules_beyond<'a>(hint: &str, policy: Option<&'a str>) -> std::str::Lines<'a> {
    policy.filter(|policy| !policy.lines().all(|rule| hint.contains(rule))).unwrap_or_default().lines()
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.reason, self.message)
    }
}

impl std::error::Error for Fault {}
