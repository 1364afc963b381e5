//! Reconciles `image`. The answer is the status, so there is never a step to apply.

use std::convert::Infallible;
use std::sync::Arc;

use pillion_consul::AgentCache;
use pillion_runtime::{Goal, Plan, Reconciler, Resources, Waker};
use pillion_schemas::Fault;
use pillion_schemas::kinds::image::{Image, ImageResult, ImageSpec};

use crate::fetch::Fetcher;
use crate::nodes::NodeCache;
use crate::plan::Seen;
use crate::query::Query;

pub(crate) struct Resolver {
    pub(crate) agent: AgentCache,
    pub(crate) nodes: Arc<NodeCache>,
    pub(crate) images: Arc<Resources<Image>>,
    pub(crate) fetcher: Fetcher,
}

impl Reconciler for Resolver {
    type Kind = Image;
    type Seen = Option<Seen>;
    type Step = Infallible;

    async fn observe(&self, goal: &Goal<ImageSpec>, waker: &Waker) -> Result<Option<Seen>, Fault> {
        let name = goal.key.scope.as_str();
        let Some(spec) = goal.wanted() else {
            self.nodes.unfollow(name, waker);
            return Ok(None);
        };
        let (node, mut own_agent) = (self.nodes.follow(name, waker), None);
        if node.is_none() && spec.versions.is_none() {
            own_agent = Some(self.agent.get().await.map(|agent| agent.facts()));
        }
        let query = Query::new(name, spec, node.as_deref(), own_agent)?;
        let seen = self.fetcher.observe(query, || self.images.last_result(&goal.key)).await?;
        if seen.outage().is_some() && seen.resolve().is_ok() {
            waker.look_again_soon();
        }
        Ok(Some(seen))
    }

    fn plan(_: &Goal<ImageSpec>, seen: &Option<Seen>) -> Result<Plan<Infallible, ImageResult>, Fault> {
        let Some(seen) = seen else { return Ok(Plan::Gone) };
        let (result, warnings) = seen.resolve()?;
        Ok(Plan::Ready(result, warnings))
    }

    async fn apply(&self, _: &mut Option<Seen>, step: Infallible) -> Result<(), Fault> {
        match step {}
    }
}
