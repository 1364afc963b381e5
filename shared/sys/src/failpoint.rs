//! The points between steps, where the test kit's own binary kills the process.

use std::sync::OnceLock;

static HOOK: OnceLock<fn(&str)> = OnceLock::new();

/// Calls `hook` at every failpoint from now on. No released program sets one.
pub fn on_failpoint(hook: fn(&str)) {
    let _ = HOOK.set(hook);
}

/// Marks a point where something durable has just changed, or is about to.
pub fn failpoint(name: &str) {
    if let Some(hook) = HOOK.get() {
        hook(name);
    }
}
