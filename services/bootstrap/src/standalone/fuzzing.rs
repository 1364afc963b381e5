//! The way into the parsers of `once` and `run`, which is public only for `fuzz/`.

use clap::Parser;
use pillion_sys::UsageError;

use super::definitions::Definitions;
use super::flags::JobFlags;

#[derive(Parser)]
struct CommandLine {
    #[command(flatten)]
    flags: JobFlags,
}

impl crate::Args {
    /// Reads the flags of `once` and its `--definition`, and does nothing with them. Gives `None` for a bad flag.
    pub fn check_once(arguments: &[String]) -> Option<Result<(), UsageError>> {
        let flags = CommandLine::try_parse_from(arguments).ok()?.flags;
        if let Some(kind) = flags.gateway.kind() {
            flags.gateway.definition(&kind, flags.proxy_id(), 8443).body();
        }
        Some(Definitions::load(&[], flags.definition.as_deref()).and_then(|Definitions { spec, .. }| {
            flags.selector(&spec).map_err(UsageError)?;
            spec.check_listeners(spec.bootstrapped().as_deref()).map_err(|invalid| UsageError(invalid.to_string()))
        }))
    }
}
