//! Writes the table of EC2 CPU figures. It is a program of its own, so that no service links an AWS client.
//!
//! Start at `run`. `api` asks EC2, and `table` makes the text.

mod api;
mod table;

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::SystemTime;

use anyhow::{Context, bail, ensure};
use clap::Parser;
use futures::{StreamExt, TryStreamExt};
use indicatif::{ProgressBar, ProgressStyle};

use table::Table;

const REGIONS_AT_ONCE: usize = 4;

/// Reads every enabled region's instance types, with the usual AWS_* credentials, and writes the CPU table
#[derive(Parser)]
struct Args {
    /// The table's file
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
    /// Write nothing, and exit 1 if the table is out of date
    #[arg(long)]
    check: bool,
    /// Read only this region. It can be repeated
    #[arg(long, value_name = "REGION")]
    only: Vec<String>,
    /// Leave out this region, such as one that a policy denies. It can be repeated
    #[arg(long, value_name = "REGION")]
    skip: Vec<String>,
    /// What the table's head names as its origin [default: the EC2 API]
    #[arg(long, value_name = "TEXT")]
    origin: Option<String>,
    #[command(flatten)]
    aws: api::AwsArgs,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match run(Args::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn run(args: Args) -> anyhow::Result<()> {
    let table = read_all(&args).await.context("the table was left as it was")?;
    let path = args.output.display();
    let old = match std::fs::read_to_string(&args.output) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => String::new(),
        read => read.with_context(|| format!("cannot read {path}"))?,
    };
    table.warnings().for_each(|warning| eprintln!("{warning}"));
    let changed = table.differences(&old);
    if changed.is_empty() {
        println!("{path} is up to date, with {} types", table.len());
    } else if args.check {
        let some = changed.iter().take(10).map(String::as_str).collect::<Vec<_>>().join(", ");
        bail!("{path} is out of date for {} of the types ({some}); run `just ec2-table`", changed.len());
    } else {
        let default = if args.aws.endpoint().is_some() { "a server other than AWS's" } else { "the EC2 API" };
        let today = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let text = table.render(args.origin.as_deref().unwrap_or(default), &today[..10]);
        pillion_sys::files::replace(&args.output, text.as_bytes())
            .and_then(|()| std::fs::set_permissions(&args.output, PermissionsExt::from_mode(0o644)))
            .with_context(|| format!("cannot write {path}"))?;
        println!("wrote {path}, with {} types; {} changed", table.len(), changed.len());
    }
    Ok(())
}

async fn read_all(args: &Args) -> anyhow::Result<Table> {
    let api = api::Api::new(&args.aws)?;
    let mut regions = api.regions().await.context("cannot list the regions")?;
    if let Some(unknown) = args.only.iter().find(|name| !regions.iter().any(|region| region.name == **name)) {
        bail!("{unknown} is not among the account's enabled regions");
    }
    regions.retain(|region| {
        (args.only.is_empty() || args.only.contains(&region.name)) && !args.skip.contains(&region.name)
    });
    ensure!(!regions.is_empty(), "there is no region to read");

    let bar = ProgressBar::new(regions.len() as u64)
        .with_style(ProgressStyle::with_template("{bar:30} {pos}/{len} regions, {eta} left")?);
    bar.tick();
    let read = async |region: api::Region| {
        let failure = || format!("cannot read {0}; if it is meant to be closed to you, add `--skip {0}`", region.name);
        let types = api.instance_types(&region).await.with_context(failure)?;
        // An empty listing would quietly drop whatever only this region offers.
        ensure!(!types.is_empty(), "{} lists no instance types", region.name);
        bar.inc(1);
        bar.suspend(|| eprintln!("{}: {} types", region.name, types.len()));
        Ok((region.name, types))
    };
    let listings: anyhow::Result<Vec<_>> =
        futures::stream::iter(regions).map(read).buffer_unordered(REGIONS_AT_ONCE).try_collect().await;
    bar.finish_and_clear();
    Ok(Table::new(listings?))
}
