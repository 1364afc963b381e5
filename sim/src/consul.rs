//! A fake Consul agent, with all that can go wrong on the way to it.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;
use pillion_bus::fake::FakeClient;
use pillion_fakes::fake_consul::FakeConsul;
use pillion_http::in_memory::{Answer, Call, InMemoryAgent};
use tokio::time::sleep;

const LATENCY: Duration = Duration::from_millis(2);

#[derive(Default)]
struct State {
    is_down: bool,
    /// This many writes land, and yet get no answer.
    lost_answers: u32,
    writes: u64,
}

pub(crate) struct Agent {
    pub(crate) consul: FakeConsul,
    state: Mutex<State>,
    /// This is called after each write.
    inspect: Box<dyn Fn(&FakeConsul) + Send + Sync>,
}

impl Agent {
    pub(crate) fn new(inspect: impl Fn(&FakeConsul) + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { consul: FakeConsul::default(), state: Mutex::default(), inspect: Box::new(inspect) })
    }

    pub(crate) fn writes(&self) -> u64 {
        self.state.lock().writes
    }

    /// Returns the fault's name.
    pub(crate) fn strike(&self, rng: &mut Rng) -> &'static str {
        let mut state = self.state.lock();
        if rng.bool() {
            state.lost_answers = rng.u32(1..4);
            return "LoseConsulsAnswers";
        }
        state.is_down = !state.is_down;
        if state.is_down { "StopConsul" } else { "StartConsul" }
    }

    pub(crate) fn heal(&self) {
        let mut state = self.state.lock();
        (state.is_down, state.lost_answers) = (false, 0);
    }

    /// Makes a write as another program would.
    pub(crate) fn meddle(&self, method: &str, path: &[&str]) {
        let (method, path) = (method.parse().expect("it is a method"), path.iter().map(ToString::to_string).collect());
        self.consul.answer(&Call { method, path, query: Default::default(), body: Vec::new() });
        (self.inspect)(&self.consul);
    }

    /// Gives the agent as the process with this connection to the bus reaches it.
    pub(crate) fn reached_by(self: &Arc<Self>, process: Arc<FakeClient>) -> InMemoryAgent {
        let agent = self.clone();
        Arc::new(move |call| Box::pin(agent.clone().carry(call, process.clone())))
    }

    async fn carry(self: Arc<Self>, call: Call, process: Arc<FakeClient>) -> Option<Answer> {
        sleep(LATENCY).await;
        // A process can freeze just before a write. Nothing can fence one that makes an entry, so that is not held.
        if call.query.get("cas").is_none_or(|index| index != "0") {
            process.until_released().await;
        }
        self.consul.until_due(&call).await;
        if self.state.lock().is_down {
            return None;
        }
        let (answer, mut is_lost) = (self.consul.answer(&call), false);
        // A check of an entry names the index 1, and never writes.
        if matches!(call.method.as_str(), "PUT" | "DELETE") && call.query.get("cas").is_none_or(|index| index != "1") {
            (self.inspect)(&self.consul);
            let mut state = self.state.lock();
            is_lost = state.lost_answers > 0;
            (state.lost_answers, state.writes) = (state.lost_answers.saturating_sub(1), state.writes + 1);
        }
        sleep(LATENCY).await;
        process.until_released().await;
        (!is_lost).then_some(answer)
    }
}
