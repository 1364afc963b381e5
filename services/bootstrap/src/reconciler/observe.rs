//! Reads all that the planner needs for one `proxy`. It changes nothing but what is held in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use futures::future::try_join_all;
use pillion_consul::{Consul, GrpcEndpoint, empty_if_enterprise_only};
use pillion_envoy::{ProbeDepth, XdsConnector, bootstrap, relay};
use pillion_runtime::{Goal, Reconciler, Waker};
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::proxy::{Listener, ProxyResult, ProxySpec, Registration, Service, Xds, XdsAddress};
use pillion_schemas::{Fault, Key, Reason};
use pillion_sys::{files, sha256};
use secrecy::ExposeSecret;

use super::ProxyReconciler;
use super::plan::{is_registered, local_step};
use super::seen::{Registrations, RenderedBootstrap, Seen};
use crate::output;
use crate::ports::HostListeners;
use crate::readiness::{AccessReview, expiry_warnings};
use crate::registration::desired::{DesiredService, RESOURCE_MARK, is_from_another_node, tenancy_of, tenancy_of_proxy};
use crate::registration::require_proxy;

/// What one round of a pass leaves for the next round, and for no later one. So a round that fails leaves nothing.
#[derive(Default)]
pub(crate) struct RoundCache {
    pub(super) just_registered: BTreeSet<String>,
    /// The agent is slow to describe itself, so it is not asked for its gRPC port again after a step.
    pub(super) endpoint: Option<(Option<XdsAddress>, GrpcEndpoint)>,
    probe: Option<ProbeResult>,
}

/// Consul served the proxy with this version of `xds`, when the probe's inputs had this digest.
struct ProbeResult {
    inputs: String,
    xds: Xds,
}

impl ProxyReconciler {
    pub(super) async fn read_all(&self, goal: &Goal<ProxySpec>, waker: &Waker) -> Result<(Seen, Consul), Fault> {
        let resource = goal.key.name.as_str();
        let path = self.output_dir.join(resource).join("envoy-bootstrap.json");
        let mut seen = Seen { resource: resource.into(), path, ..Seen::default() };
        let mut cache = RoundCache::default();
        if let Some(spec) = goal.wanted() {
            let outputs = [Some(seen.path.clone()), spec.relay.then(|| seen.socket())].into_iter().flatten();
            self.poller.watch_files(resource, waker, self.input_files(spec).chain(outputs).collect()).await;
            if spec.relay {
                self.input_files(spec).for_each(|path| self.poller.watch_closely(&path));
            }
            cache = self.round_caches.lock().insert(resource.into(), cache).unwrap_or_default();
            seen.removals_to_cancel = &self.guard.identities(resource).await & &self.identities(&goal.key, spec);
        } else {
            self.forget(resource);
        }
        seen.are_assignments_damaged = self.assignments.is_damaged(resource);
        seen.relay = self.relays.observe(resource, &seen.socket());
        if local_step(goal.wanted(), &seen).is_some() {
            return Ok((seen, self.tokens.own.clone()));
        }

        let (consul, owner) = (self.client(goal).await?, self.owner);
        let file = files::attempt("read", &seen.path, move |path| output::read_with_directory(path, owner));
        let (registered, file) = futures::join!(self.read_registrations(goal, &consul), file);
        seen.file = file?;
        seen.assignments = self.stored_assignments(resource);
        seen.unconfirmed_removals = self.guard.unconfirmed(resource);
        seen.just_registered = std::mem::take(&mut cache.just_registered);
        match goal.wanted() {
            Some(spec) => self.read_desired((&goal.key, spec), waker, &consul, registered, cache, &mut seen).await?,
            None => seen.registered = registered?,
        }
        Ok((seen, consul))
    }

    /// Reads what only a resource with a spec needs: the token's rights, the ports, and what the bootstrap should be.
    async fn read_desired(
        &self,
        (key, spec): (&Key, &ProxySpec),
        waker: &Waker,
        consul: &Consul,
        registered: Result<Registrations, Fault>,
        cache: RoundCache,
        seen: &mut Seen,
    ) -> Result<(), Fault> {
        let token = consul.token().await?;
        seen.desired = DesiredService::marked(key, spec, &self.tenancy, token.as_ref())
            .map_err(|invalid| Fault::stalled(Reason::InvalidMessage, invalid.within("spec").to_string()))?;
        // A denied read names one right. It is reported only if the review, which names them all, finds nothing.
        seen.registered = match &registered {
            Err(fault) if fault.is_denial() => BTreeMap::new(),
            other => other.clone()?,
        };
        let proxy_id = spec.bootstrapped();
        let tenancy = tenancy_of_proxy(proxy_id.as_deref().unwrap_or_default(), spec, &self.tenancy);
        let identity = proxy_id.as_ref().map(|id| tenancy.qualify(id));
        let consul = &consul.within(&tenancy);
        let cached = cache.endpoint.filter(|(address, _)| *address == spec.xds_address).map(|(_, endpoint)| endpoint);
        let reviewed = self.review_access(spec, seen, consul, identity.as_deref(), cached).await?;
        let registered = registered?;

        let mut listeners = HostListeners::default();
        if let Some((review, Ok(endpoint))) = &reviewed {
            seen.endpoint = Some((spec.xds_address.clone(), endpoint.clone()));
            if let Some(proxy) = identity.as_ref().and_then(|identity| registered.get(identity)) {
                let connector = XdsConnector { consul, grpc: &self.grpc, spec, endpoint: endpoint.clone() };
                listeners = HostListeners::new(&connector, proxy, &review.bootstrap_options(spec.into()));
            }
        }
        self.read_lists(waker, consul, identity.as_deref(), &listeners, seen).await?;
        // What Consul has assigned is stored first, since a fault further on would end the pass.
        if !is_registered(seen) || seen.current_assignments() != seen.assignments {
            return Ok(());
        }
        if seen.left_over().is_empty() {
            let is_idle = seen.ports.values().all(|usage| usage.occupants.is_empty())
                && seen.listener_check.iter().all(|check| check.as_ref().is_ok_and(Vec::is_empty));
            self.poller.watch_services(&seen.resource, consul, &registered, is_idle);
        }

        let Some((id, identity)) = proxy_id.zip(identity) else { return Ok(()) };
        let proxy = require_proxy(&id, seen.registered.get(&identity))?;
        if let Some((review, endpoint)) = reviewed {
            // The stream is tried with just the token that the file will hold.
            let consul = &consul.with_token(if self.is_token_private(spec) { None } else { token });
            let connector = XdsConnector { consul, grpc: &self.grpc, spec, endpoint: endpoint? };
            seen.bootstrap = Some(self.probe_and_render(seen, &connector, &review, proxy, cache.probe).await?);
            // The probe takes a while, in which Envoy may have come or gone.
            seen.relay = self.relays.observe(&seen.resource, &seen.socket());
            // Until an Envoy runs, failing checks and upstreams are only to be expected.
            if seen.relay.as_ref().is_some_and(|relay| relay.state == relay::State::Accepted) {
                seen.traffic_warnings = review.traffic_warnings(consul, proxy, registered.values()).await;
            }
        }
        Ok(())
    }

    fn input_files(&self, spec: &ProxySpec) -> impl Iterator<Item = PathBuf> {
        let settings = self.tokens.own.settings();
        let token = spec.token.as_ref().map_or(settings.token_file.clone(), |name| self.tokens.secrets.path(name));
        let ca = self.grpc.ca(&self.tokens.own).map(Path::to_owned);
        [token, ca, settings.client_cert.clone(), settings.client_key.clone()].into_iter().flatten()
    }

    pub(super) async fn client(&self, goal: &Goal<ProxySpec>) -> Result<Consul, Fault> {
        let secret = match goal.last_spec() {
            Some(spec) => spec.token.clone(),
            // The record is lost, and the service's own token may not even see what is registered.
            None => self.stored_assignments(goal.key.name.as_str()).into_values().find_map(|stored| stored.secret),
        };
        if let Some(name) = secret {
            match self.tokens.secrets.read(&name).await {
                // A misspelt or removed secret must not block a deletion. Consul still judges the service's own token.
                Err(_) if goal.wanted().is_none() => {}
                token => return Ok(self.tokens.own.with_token(Some(token?))),
            }
        }
        Ok(self.tokens.own.with_token(self.tokens.own.token().await?))
    }

    /// Reads the desired and the stale registrations, and any others that have the resource's mark.
    pub(super) async fn read_registrations(
        &self,
        goal: &Goal<ProxySpec>,
        consul: &Consul,
    ) -> Result<Registrations, Fault> {
        let last = goal.last_spec();
        let names: &BTreeMap<_, _> = &last.iter().flat_map(|spec| &spec.services).flat_map(Service::names).collect();
        let mut identities = goal.stale.clone();
        if last.is_none() {
            identities.extend(self.stored_assignments(goal.key.name.as_str()).into_keys());
        }
        if let Some(spec) = goal.wanted() {
            identities.extend(self.identities(&goal.key, spec));
            identities.extend(spec.bootstrapped().map(|id| tenancy_of_proxy(&id, spec, &self.tenancy).qualify(&id)));
        }
        let by_id = try_join_all(identities.iter().map(async |identity| {
            let (tenancy, id) = Tenancy::split(identity);
            let name = names.get(id).map_or(id, String::as_str);
            let read = |consul: Consul| async move { consul.service_and_checks(id, name).await };
            let found = if last.is_none() || goal.stale.contains(identity) {
                empty_if_enterprise_only(self.tokens.with_fallback(&consul.within(&tenancy), None, read).await)
            } else {
                read(consul.within(&tenancy)).await
            };
            Ok::<_, Fault>(found?.map(|found| (identity.clone(), found)))
        }));
        let by_id = Registrations::from_iter(by_id.await?.into_iter().flatten());
        Ok(self.read_marked(goal, consul, &by_id).await?.into_iter().chain(by_id).collect())
    }

    /// If the record was lost, only the marks in Consul tell what an earlier spec registered. The agent goes through
    /// all its services to find them, so it is asked once and not at each resync.
    async fn read_marked(
        &self,
        goal: &Goal<ProxySpec>,
        consul: &Consul,
        known: &Registrations,
    ) -> Result<Vec<(String, Registration)>, Fault> {
        let (resource, spec) = (goal.key.name.as_str(), goal.last_spec());
        if self.poller.has_converged(resource) {
            return Ok(Vec::new());
        }
        let tenancies: BTreeSet<_> = match spec {
            Some(spec) if !spec.services.is_empty() => {
                spec.services.iter().map(|service| tenancy_of(service, spec, &self.tenancy)).collect()
            }
            _ => [spec.map(ProxySpec::tenancy).unwrap_or_default().or(&self.tenancy)].into(),
        };
        let mut all = Vec::new();
        for tenancy in tenancies {
            if goal.wanted().is_some()
                && !known.is_empty()
                && let Some(inventory) = self.inventories.get(resource, &consul.within(&tenancy), &self.tokens).await
                && inventory.marked(resource).iter().all(|id| known.contains_key(&tenancy.qualify(id)))
            {
                continue;
            }
            let list = |consul: Consul| async move { consul.services_marked(RESOURCE_MARK, resource).await };
            let listed = match goal.wanted() {
                Some(_) => list(consul.within(&tenancy)).await,
                None => empty_if_enterprise_only(self.tokens.with_fallback(&consul.within(&tenancy), None, list).await),
            };
            let own = listed?.into_iter().filter(|found| !is_from_another_node(goal.key.scope.as_str(), found));
            all.extend(own.map(|found| (tenancy.qualify(&found.id), found)));
        }
        Ok(all)
    }

    /// Fails unless the token will do. For the proxy `identity`, which gets the bootstrap, it also finds the gRPC port.
    async fn review_access(
        &self,
        spec: &ProxySpec,
        seen: &Seen,
        consul: &Consul,
        identity: Option<&str>,
        cached: Option<GrpcEndpoint>,
    ) -> Result<Option<(AccessReview, Result<GrpcEndpoint, Fault>)>, Fault> {
        let needs = Vec::from_iter(seen.desired.iter().flat_map(DesiredService::needs));
        let Some(identity) = identity else {
            return AccessReview::new(consul, needs, None).await?.check_rights(true, None).map(|()| None);
        };
        let expected = seen.expected().find(|(known, _)| known == identity).map(|(_, expected)| expected);
        // Central configuration shows only in what is registered, so that is reviewed once it is current.
        let found = seen.registered.get(identity).filter(|_| expected.is_none() || is_registered(seen));
        let proxy = found.or(expected).filter(|proxy| proxy.proxy.is_some());
        if needs.is_empty() && proxy.is_none() {
            return Ok(None);
        }

        let endpoint = async {
            match cached {
                Some(endpoint) => Ok(endpoint),
                None => self.grpc.endpoint(consul, spec.xds_address.as_ref()).await,
            }
        };
        let (review, endpoint) = futures::join!(AccessReview::new(consul, needs, proxy), endpoint);
        let review = review?;
        if review.acls_are_on && self.is_token_private(spec) && consul.token().await?.is_some() {
            let problem = "the proxy names no `token`, and the service's own may not go into its bootstrap";
            return Err(Fault::stalled(Reason::TokenMissing, problem).with_hint(
                "Put a token for this proxy in a file in `--secrets-dir`, and give that file's name as `token`. Or start the service with `--share-token`, which gives its own to every such Envoy",
            ));
        }
        review.check_rights(expected.is_some(), endpoint.as_ref().err())?;
        Ok(Some((review, endpoint)))
    }

    /// Tells whether the token in use is the service's own, and must stay out of the bootstrap.
    fn is_token_private(&self, spec: &ProxySpec) -> bool {
        spec.token.is_none() && !self.shares_token
    }

    /// Renders the bootstrap once the probe has passed. The probe opens no stream if the same proxy was served before
    /// by a Consul that logs each stream as an error.
    async fn probe_and_render(
        &self,
        seen: &Seen,
        connector: &XdsConnector<'_>,
        review: &AccessReview,
        proxy: &Registration,
        earlier: Option<ProbeResult>,
    ) -> Result<RenderedBootstrap, Fault> {
        let XdsConnector { consul, spec, endpoint, .. } = connector;
        let (resource, token) = (&seen.resource, consul.token().await?);
        let secret = token.as_ref().map_or("", ExposeSecret::expose_secret);
        let inputs = (&endpoint.address, &endpoint.agent, spec, &proxy.fields, review);
        let inputs = sha256(format!("{inputs:?}{secret}").as_bytes());
        let served_with = earlier.filter(|earlier| earlier.inputs == inputs).map(|earlier| earlier.xds);
        let connection = if served_with == Some(Xds::V3) {
            futures::try_join!(connector.connect(ProbeDepth::Connection), consul.check_connect())?.0
        } else {
            let awaits_resources = served_with.is_none();
            review.probe(connector, proxy, None, awaits_resources).await?
        };
        self.update_cache(resource, |cache| cache.probe = Some(ProbeResult { inputs, xds: connection.xds }));

        let options = bootstrap::Options { relay: relay_path(spec, &seen.socket())?, ..(*spec).into() };
        let text = bootstrap::render(proxy, &connection, token.as_ref(), &review.bootstrap_options(options))?;
        let mut private = Vec::new();
        // An Envoy that sees the gRPC port elsewhere than the service does is known to be in another network.
        if spec.probe_address.is_none() {
            private.push(Listener::new("the admin interface", spec.admin()));
            private.extend(proxy.upstream_listeners().unwrap_or_default());
        }
        let mut warnings = expiry_warnings(consul, &connection).await;
        warnings.extend(review.warning().into_iter().chain(self.reservations.note_private(resource, &private)));
        let (proxy_id, xds) = (Some(proxy.id.clone()), Some(connection.xds));
        let consul_version = connection.endpoint.agent.as_ref().map(|agent| agent.version.clone());
        let result = ProxyResult { proxy_id, xds, consul_version, ..ProxyResult::default() };
        // A key is left out of its text, but it changes only with its certificate.
        let way = (&endpoint.address, &spec.probe_address, &connection.tls);
        let credentials = sha256(format!("{way:?}{secret}").as_bytes());
        Ok(RenderedBootstrap { text, result, warnings, credentials, may_be_silent: review.may_be_silent(proxy) })
    }
}

/// Returns where Envoy sees the relay's `socket`, if the proxy has a relay.
fn relay_path(spec: &ProxySpec, socket: &Path) -> Result<Option<String>, Fault> {
    let path = spec.relay.then(|| spec.relay_path.clone().unwrap_or_else(|| socket.display().to_string()));
    if path.as_ref().is_some_and(|path| path.len() > ProxySpec::MAX_SOCKET_PATH) {
        let problem = format!("{} is too long for a socket's path, so Envoy cannot connect to it", socket.display());
        let hint = "Shorten the proxy's name or `--output-dir`. Or give Envoy a shorter way there, as `relay_path`";
        return Err(Fault::stalled(Reason::FileError, problem).with_hint(hint));
    }
    Ok(path)
}
