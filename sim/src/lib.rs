//! A deterministic simulation of the real runtime and the real rollout service, on a fake bus and a paused clock.
//!
//! Start at [`simulate`]. A `publisher` changes resources while `faults` strike the `site`. The `world` stands in for
//! Consul, and checks each change as it happens. Then the faults stop, and the `judge` checks where all has come to rest.
#![doc(hidden)]

mod faults;
mod judge;
mod publisher;
mod site;
mod trace;
mod world;

use std::time::Duration;

use fastrand::Rng;
use tokio::task::LocalSet;
use tokio::time::sleep;

use faults::Faults;
use publisher::Publisher;
use site::Site;
pub use trace::Run;

const ROUNDS: u64 = 4;
const FAULTS_IN_A_ROUND: u64 = 5;
pub const FAULTS_IN_A_RUN: u64 = ROUNDS * FAULTS_IN_A_ROUND;

/// Gives the same run for the same seed.
pub fn simulate(seed: u64) -> Run {
    let executor = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    LocalSet::new().block_on(&executor.expect("an executor with no I/O can be built"), async {
        let mut rng = Rng::with_seed(seed);
        let mut site = Site::start(rng.fork()).await;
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
            faults.heal_all(&mut site);
            judge::judge(&site, &mut publisher).await;
            if site.trace.has_violation() {
                break;
            }
        }
        site.trace.finish(seed)
    })
}

/// Most pauses fall inside a pass, and some outlast a lease.
fn pause(rng: &mut Rng) -> Duration {
    let longest = [0, 10, 10, 50, 50, 300, 4000, 20_000][rng.usize(..8)];
    Duration::from_millis(rng.u64(..=longest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_same_seed_gives_the_same_trace() {
        for seed in 0..10 {
            let (first, second) = (simulate(seed), std::thread::spawn(move || simulate(seed)).join().unwrap());
            assert!(first.lines.len() > 50 && first.lines == second.lines, "seed {seed}");
            assert!(first.lines != simulate(seed + 1).lines);
        }
    }

    #[test]
    fn no_invariant_is_broken() {
        // These have each found a bug.
        let found = [263, 332, 808, 1030, 1201, 2384, 2989, 3240, 4721, 5576, 6214];
        for seed in found.into_iter().chain(0..40) {
            let run = simulate(seed);
            assert!(run.violation.is_none(), "{}", run.report(40));
        }
    }
}
