//! The flags that every program reads in the same way: logging, durations, booleans and paths.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use pillion_schemas::text::duration;
use tracing::level_filters::LevelFilter;

#[derive(clap::Args)]
pub struct LogArgs {
    /// How log lines are written to standard error
    #[arg(long, env = "PILLION_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    pub(crate) log_format: LogFormat,
    /// One of error, warn, info, debug
    #[arg(long, env = "PILLION_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    pub(crate) log_level: LevelFilter,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

/// Reads a flag that gives a length of time. The limit keeps every sum with a clock's time in range.
pub fn span(text: &str) -> Result<Duration, String> {
    let span = duration(text).ok_or("expected a duration with its unit, such as 30s, 5m or 1h 30m")?;
    if span <= Duration::from_hours(24 * 366 * 10) { Ok(span) } else { Err("expected 10 years at most".into()) }
}

/// Reads a flag that says how often to do something.
pub fn period(text: &str) -> Result<Duration, String> {
    let period = span(text)?;
    let allowed = Duration::from_millis(100)..=Duration::from_secs(24 * 3600);
    if allowed.contains(&period) { Ok(period) } else { Err("expected 100ms to 24h".into()) }
}

/// Reads a boolean as Go does, so that a variable means the same to pillion as to `consul` and `nomad`.
pub fn boolean(text: &str) -> Result<bool, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "t" | "true" => Ok(true),
        "" | "0" | "f" | "false" => Ok(false),
        _ => Err("expected true or false"),
    }
}

/// Reads a path. Unlike clap's own parser, this lets a variable be empty.
pub fn optional_path(text: &str) -> Result<PathBuf, Infallible> {
    Ok(text.into())
}

/// Reads an address to listen on.
pub fn listen_address(text: &str) -> Result<SocketAddr, String> {
    let full = match text.split_once(':') {
        Some(("", port)) => format!("0.0.0.0:{port}"),
        Some(("localhost", port)) => format!("127.0.0.1:{port}"),
        _ => text.into(),
    };
    full.parse().map_err(|_| "expected IP:PORT or :PORT".into())
}
