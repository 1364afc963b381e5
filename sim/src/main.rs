use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use clap::Parser;
use pillion_sim::{FAULTS_IN_A_RUN, ScenarioName, simulate};

/// Runs seeded simulations on every core, and prints each that breaks an invariant
#[derive(Parser)]
struct Flags {
    /// How many faults to make in all
    #[arg(long, default_value_t = 1_000_000)]
    faults: u64,
    /// Each seed is run with each of these
    #[arg(long, value_delimiter = ',', default_values = ["rollouts", "entries", "nodes", "volumes"])]
    scenario: Vec<ScenarioName>,
    /// The first seed
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Stop after this many failed runs
    #[arg(long, default_value_t = 10)]
    failures: u64,
    /// How many lines of a failed run's trace to print
    #[arg(long, default_value_t = 40)]
    lines: usize,
    /// Run each seed twice, and fail if the two traces differ
    #[arg(long)]
    twice: bool,
    /// Print the services' logs too; give `--faults 1` for a single run
    #[arg(long)]
    logs: bool,
    #[command(flatten)]
    log: pillion_sys::LogArgs,
}

fn main() -> ExitCode {
    let (flags, began) = (Flags::parse(), Instant::now());
    if flags.logs {
        pillion_sys::start_logging(&flags.log);
    }
    let runs = (flags.seed..).flat_map(|seed| flags.scenario.iter().map(move |scenario| (*scenario, seed)));
    let runs = parking_lot::Mutex::new(runs.take(flags.faults.div_ceil(FAULTS_IN_A_RUN) as usize));
    let (done, failed) = (AtomicU64::new(0), AtomicU64::new(0));
    let next = || if failed.load(Ordering::Relaxed) < flags.failures { runs.lock().next() } else { None };
    let work = || {
        while let Some((scenario, seed)) = next() {
            let mut run = simulate(scenario, seed);
            if flags.twice {
                run.compare_with(&simulate(scenario, seed));
            }
            done.fetch_add(1, Ordering::Relaxed);
            if run.violation.is_some() {
                failed.fetch_add(1, Ordering::Relaxed);
                println!("{}", run.report(flags.lines));
            }
        }
    };
    std::thread::scope(|threads| {
        (0..std::thread::available_parallelism().map_or(1, usize::from)).for_each(|_| drop(threads.spawn(work)));
    });
    let (done, failed) = (done.into_inner(), failed.into_inner());
    println!("{} faults in {done} runs and {:.0?}; {failed} runs failed", done * FAULTS_IN_A_RUN, began.elapsed());
    if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
