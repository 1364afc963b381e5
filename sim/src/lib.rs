//! A deterministic simulation of the real services, on a fake bus, a fake Consul, a fake CSI plugin and a paused clock.
//!
//! Start at [`simulate`]. A `publisher` changes the resources of one of the `scenarios` while `faults` strike the `site`.
//! The `ledger` checks each change of the world as it happens. Then the faults stop, and the `judge` checks where all has
//! come to rest.
#![doc(hidden)]

mod consul;
mod faults;
mod judge;
mod ledger;
mod publisher;
mod scenarios;
mod site;
mod trace;

use std::time::Duration;

use fastrand::Rng;
use tokio::task::LocalSet;
use tokio::time::sleep;

use faults::Faults;
use publisher::Publisher;
pub use scenarios::ScenarioName;
use site::Site;
pub use trace::Run;

const ROUNDS: u64 = 4;
const FAULTS_IN_A_ROUND: u64 = 5;
pub const FAULTS_IN_A_RUN: u64 = ROUNDS * FAULTS_IN_A_ROUND;

/// Gives the same run for the same scenario and seed.
pub fn simulate(scenario: ScenarioName, seed: u64) -> Run {
    // The nodes' files are real, and in memory so that syncing them takes no time.
    let directory = tempfile::tempdir_in("/dev/shm").expect("/dev/shm takes a directory");
    pillion_sys::simulated_disk::start();
    // Some ids come from this thread's own generator.
    fastrand::seed(seed);
    let executor = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    LocalSet::new().block_on(&executor.expect("an executor with no I/O can be built"), async {
        let mut rng = Rng::with_seed(seed);
        let mut site = Site::start(scenario, directory.path(), rng.fork()).await;
        let (mut publisher, mut faults) = (Publisher::new(&site, rng.fork()), Faults::new(rng.fork()));
        for _ in 0..ROUNDS {
            for _ in 0..FAULTS_IN_A_ROUND {
                for _ in 0..rng.u8(..4) {
                    publisher.change_something().await;
                    sleep(pause(&mut rng)).await;
                }
                faults.strike(&mut site).await;
                sleep(pause(&mut rng)).await;
            }
            let is_order_lost = faults.may_have_lost_the_order();
            faults.heal_all(&mut site).await;
            judge::judge(&site, &mut publisher, is_order_lost).await;
            if site.stage.trace.has_violation() {
                break;
            }
        }
        site.stage.trace.finish(scenario, seed)
    })
}

/// Most pauses fall inside a pass, and some outlast a lease.
fn pause(rng: &mut Rng) -> Duration {
    let longest = [0, 10, 10, 50, 50, 300, 4000, 20_000][rng.usize(..8)];
    Duration::from_millis(rng.u64(..=longest))
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;

    use super::ScenarioName::{Entries, Nodes, Rollouts, Volumes};
    use super::*;

    /// With this many seeds for each scenario, the tests take about a minute unoptimized.
    const SEEDS: u64 = 40;

    #[test]
    fn the_same_seed_gives_the_same_trace() {
        for (seed, &scenario) in (0..20).zip(ScenarioName::value_variants().iter().cycle()) {
            let second = std::thread::spawn(move || simulate(scenario, seed));
            let first = simulate(scenario, seed);
            assert!(first.lines.len() > 50 && first.lines == second.join().unwrap().lines, "{}", first.report(0));
        }
        assert!(simulate(Rollouts, 0).lines != simulate(Rollouts, 1).lines);
    }

    /// Each of the `found` seeds has shown a bug.
    fn holds(scenario: ScenarioName, found: &[u64]) {
        for seed in found.iter().copied().chain(0..SEEDS) {
            let run = simulate(scenario, seed);
            assert!(run.violation.is_none(), "{}", run.report(40));
        }
    }

    #[test]
    fn rollouts_break_no_invariant() {
        holds(Rollouts, &[386, 1054, 2509, 3856, 8997, 9087, 10983]);
    }

    #[test]
    fn entries_break_no_invariant() {
        holds(Entries, &[639, 770, 1262, 3116, 9911, 10163]);
    }

    #[test]
    fn nodes_break_no_invariant() {
        holds(Nodes, &[4507, 4630, 6023, 6571, 11821]);
    }

    #[test]
    fn volumes_break_no_invariant() {
        holds(Volumes, &[185, 441, 446, 576, 601, 2662, 7633, 8610, 10439, 10593]);
    }
}
