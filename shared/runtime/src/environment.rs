//! The seam between the runtime and all that is not repeatable: the bus, the wall clock and chance.
//!
//! Deadlines and pauses use tokio's clock, which a test can pause. With that, a fake bus, a simulated clock and a seed,
//! a service runs in process and hours pass at once.

use std::sync::Arc;
use std::time::SystemTime;

use fastrand::Rng;
use parking_lot::Mutex;
use pillion_bus::Bus;
use tokio::time::Instant;

pub struct Environment {
    pub bus: Bus,
    pub clock: Clock,
    pub random: Random,
}

#[derive(Clone, Copy)]
pub enum Clock {
    System,
    /// The clock showed this time at this instant, and moves with tokio's.
    Simulated(SystemTime, Instant),
}

impl Clock {
    pub fn now(self) -> SystemTime {
        match self {
            Self::System => SystemTime::now(),
            Self::Simulated(time, instant) => time + instant.elapsed(),
        }
    }
}

/// The source of all jitter and ids. The default is seeded by the system.
#[derive(Clone, Default)]
pub struct Random(Arc<Mutex<Rng>>);

impl Random {
    pub fn with_seed(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(Rng::with_seed(seed))))
    }

    /// Gives a generator of its own to one user, whose draws then change nobody else's.
    pub fn fork(&self) -> Rng {
        self.0.lock().fork()
    }
}
