//! Forwards one of Envoy's calls.
//!
//! Envoy waits longer after each stream that fails, for up to 30 s. So it is not told of a failure before Consul has
//! answered: the relay keeps its requests, and tries again itself. That also saves a call whose token was just revoked.

use std::future::{pending, poll_fn};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use h2::server::SendResponse;
use h2::{RecvStream, SendStream};
use http::Request;
use pillion_consul::redacted;
use pillion_schemas::Fault;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::method::Method;
use super::pipe::{Broken, Pipe};
use super::report::{ConnectionReporter, State};
use super::resync::Resync;
use super::upstream::{Credentials, Route, Upstream};
use crate::dialer::DialError;
use crate::grpc::{self, FirstResponse, Frames, PERMISSION_DENIED, UNAUTHENTICATED, UNAVAILABLE, first_response};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const MAX_PAUSE: Duration = Duration::from_secs(2);
/// Consul gathers a proxy's changes for 200 ms before it sends them. What has not come after this is not coming.
const SILENCE: Duration = Duration::from_secs(2);
/// After a rejection, Envoy gets a new stream this often, on which it is sent everything again.
const RETRY_REJECTED: Duration = Duration::from_secs(10);

pub(super) struct Call<C> {
    method: Method,
    path: String,
    requests: Pipe,
    /// This holds all that Envoy has sent, until Consul answers.
    kept: Vec<Bytes>,
    resync: Option<Resync>,
    upstream: Arc<Upstream<C>>,
    /// Only a discovery stream is reported on.
    reporter: Option<Arc<ConnectionReporter>>,
}

/// Consul's side of a call that it has begun to answer.
struct Answered {
    route: Route,
    to_consul: SendStream<Bytes>,
    responses: Pipe,
}

enum Unanswered {
    Failed(Fault),
    /// The credentials have been replaced while Consul was silent.
    Renewed,
    /// Envoy has given the call up, or has sent more than can be kept.
    Abandoned,
}

impl<C: Credentials> Call<C> {
    pub(super) fn new(
        method: Method,
        request: Request<RecvStream>,
        upstream: Arc<Upstream<C>>,
        reporter: Option<Arc<ConnectionReporter>>,
    ) -> Self {
        let path = request.uri().path().into();
        let requests = Pipe { source: request.into_body(), unsent: Default::default() };
        let has_rejected = reporter.as_ref().is_some_and(|reporter| reporter.begin_stream());
        let resync = (has_rejected && method == Method::DeltaDiscovery).then(Resync::default);
        Self { method, path, requests, kept: Vec::new(), resync, upstream, reporter }
    }

    pub(super) async fn forward(mut self, mut respond: SendResponse<Bytes>) -> Option<()> {
        let answered = tokio::select! {
            // The future is boxed, so that a stream does not hold its memory for life.
            answered = Box::pin(self.until_answered()) => answered?,
            _ = poll_fn(|context| respond.poll_reset(context)) => return None,
        };
        self.reporter.iter().for_each(|reporter| reporter.answered());
        self.pass_through(answered, respond.send_response(grpc::response_head(), false).ok()?).await
    }

    async fn until_answered(&mut self) -> Option<Answered> {
        // The first failure may only mean that the token or the connection in use was old.
        let mut pause = Duration::ZERO;
        loop {
            match self.attempt().await {
                Ok(answered) => return Some(answered),
                Err(Unanswered::Abandoned) => return None,
                Err(Unanswered::Renewed) => continue,
                Err(Unanswered::Failed(_)) if pause.is_zero() => {}
                Err(Unanswered::Failed(fault)) => {
                    self.reporter.iter().for_each(|reporter| reporter.trouble(State::Failing(fault.clone())));
                    let _ = timeout(pause, self.upstream.renewals.subscribe().changed()).await;
                }
            }
            pause = (pause * 2).clamp(FIRST_PAUSE, MAX_PAUSE);
        }
    }

    async fn attempt(&mut self) -> Result<Answered, Unanswered> {
        let route = self.upstream.route().await.map_err(Unanswered::Failed)?;
        let error = match route.open(&self.path).await {
            Ok((response, mut to_consul)) => {
                match self.send_until(first_response(response), &route, &mut to_consul).await? {
                    Ok(FirstResponse::Data(first, source)) => {
                        return Ok(Answered { route, to_consul, responses: Pipe { source, unsent: [first].into() } });
                    }
                    Ok(FirstResponse::Status { code, message }) => {
                        match code {
                            PERMISSION_DENIED | UNAUTHENTICATED => self.upstream.forget_token(),
                            _ => self.upstream.forget_connection(&route),
                        }
                        let words = redacted(message, route.token.as_ref());
                        return Err(Unanswered::Failed(route.dialer().explain_status(code, &words)));
                    }
                    Ok(FirstResponse::NotGrpc) => DialError::Explained(route.dialer().not_xds()),
                    Err(error) => error.into(),
                }
            }
            Err(error) => error,
        };
        self.upstream.forget_token();
        self.upstream.forget_connection(&route);
        Err(Unanswered::Failed(route.dialer().explain(error).await))
    }

    /// Sends all of Envoy's requests from the start, and goes on doing so until `response` is there.
    async fn send_until<T>(
        &mut self,
        response: impl Future<Output = T>,
        route: &Route,
        to_consul: &mut SendStream<Bytes>,
    ) -> Result<T, Unanswered> {
        let Self { method, requests, kept, resync, upstream, reporter, .. } = self;
        requests.unsent = kept.iter().filter(|data| !data.is_empty()).cloned().collect();
        let mut size: usize = kept.iter().map(Bytes::len).sum();
        let keep = |data| {
            let data = outgoing(resync, data, *method)?;
            // A copy is kept, since a slice would hold on to the whole buffer that it was read into.
            kept.push(Bytes::copy_from_slice(&data));
            size += data.len();
            (size <= method.buffer_limit()).then_some(data)
        };
        let silence = async {
            sleep(SILENCE).await;
            reporter.iter().for_each(|reporter| reporter.trouble(State::Silent(route.dialer().silence())));
            pending().await
        };
        tokio::select! {
            response = response => Ok(response),
            () = upload(requests, to_consul, keep) => Err(Unanswered::Abandoned),
            () = upstream.until_replaced(route) => Err(Unanswered::Renewed),
            never = silence => never,
        }
    }

    /// Copies both ways until either side ends the call, or until Envoy is to open a new stream.
    async fn pass_through(self, answered: Answered, mut to_envoy: SendStream<Bytes>) -> Option<()> {
        let Self { method, mut requests, kept, mut resync, upstream, reporter, .. } = self;
        let Answered { route, mut to_consul, mut responses } = answered;
        let mut frames = Frames::default();
        let mut hear = |data: &Bytes| {
            let Some(reporter) = &reporter else { return true };
            frames.push(data);
            while let Some(request) = frames.next_message() {
                reporter.hear(method, request, route.token.as_ref());
            }
            frames.pending() <= method.buffer_limit()
        };
        kept.into_iter().for_each(|data| _ = hear(&data));
        let pass = |data| outgoing(&mut resync, data, method).filter(&mut hear);
        let needs_a_new_stream = async {
            let Some(reporter) = &reporter else { return pending().await };
            tokio::select! {
                () = upstream.until_replaced(&route) => {}
                () = until_a_retry_is_due(reporter, &upstream.registrations) => {}
            }
        };
        let trailers = tokio::select! {
            copied = responses.copy_to(&mut to_envoy, Some) => match copied {
                Ok(()) => responses.source.trailers().await.ok().flatten(),
                Err(_) => None,
            },
            () = upload(&mut requests, &mut to_consul, pass) => return None,
            () = needs_a_new_stream => Some(grpc::status(UNAVAILABLE, "the relay asks for a new stream")),
        };
        to_envoy.send_trailers(trailers.unwrap_or_else(|| grpc::status(UNAVAILABLE, "the relay has lost Consul"))).ok()
    }
}

/// Returns only if Envoy has rejected something.
async fn until_a_retry_is_due(reporter: &ConnectionReporter, registrations: &Notify) {
    loop {
        if timeout(RETRY_REJECTED, registrations.notified()).await.is_ok() {
            sleep(SILENCE).await;
        }
        if reporter.is_still_rejecting() {
            return;
        }
    }
}

fn outgoing(resync: &mut Option<Resync>, data: Bytes, method: Method) -> Option<Bytes> {
    match resync {
        Some(resync) => resync.rewrite(&data, method.buffer_limit()),
        None => Some(data),
    }
}

/// Copies Envoy's requests to Consul. It returns only if Envoy's side breaks, since Consul's response tells of its own.
async fn upload(requests: &mut Pipe, to_consul: &mut SendStream<Bytes>, filter: impl FnMut(Bytes) -> Option<Bytes>) {
    match requests.copy_to(to_consul, filter).await {
        Err(Broken::Source) => return,
        Err(Broken::Sink) => {}
        Ok(()) => _ = to_consul.send_data(Bytes::new(), true),
    }
    pending().await
}
