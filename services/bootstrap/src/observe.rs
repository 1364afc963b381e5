//! Reading all that the planner needs for one `proxy`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use futures::future::try_join_all;
use pillion_consul::{Consul, GrpcEndpoint, empty_if_enterprise_only};
use pillion_envoy::{ProbeDepth, XdsConnection, XdsConnector, bootstrap as envoy};
use pillion_runtime::{Goal, Waker};
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::proxy::{Listener, ProxyResult, ProxySpec, Registration, Service, Xds};
use pillion_schemas::{Fault, Key, Reason};
use pillion_sys::{files, sha256};
use secrecy::ExposeSecret;

use crate::bound::Bound;
use crate::link;
use crate::output;
use crate::patrol::{Admission, Carried};
use crate::plan::{Bootstrap, Seen, assignments, is_registered, left_over};
use crate::readiness::{Candidate, Review};
use crate::runner::Runner;
use crate::wanted::{RESOURCE, Wanted, tenancy_of, tenancy_of_proxy};

fn options(spec: &ProxySpec, review: &Review) -> envoy::Options {
    envoy::Options { entry_ports: review.entry_ports().into(), ..spec.into() }
}

impl Runner {
    /// `consul` has the proxy's token.
    pub(crate) async fn look(
        &self,
        goal: &Goal<ProxySpec>,
        waker: &Waker,
        consul: &Consul,
        carried: Carried,
    ) -> Result<Seen, Fault> {
        let (key, owner, path) = (&goal.key, self.owner, self.path(&goal.key));
        let file = files::attempt("read", &path, move |path| output::read_with_directory(path, owner));
        let (registered, file) = futures::join!(self.registered(goal, consul), file);
        if self.assigned.is_damaged(key.name.as_str()) {
            self.assigned.put(key.name.as_str(), None).await?;
        }
        let mut seen = Seen {
            assigned: self.assignments(key),
            in_doubt: self.aftermath.in_doubt(key),
            just_registered: carried.just_registered,
            path,
            file: file?,
            ..Seen::default()
        };
        let Some(spec) = goal.wanted() else { return Ok(Seen { registered: registered?, ..seen }) };

        let token = consul.token().await?;
        seen.wanted = Wanted::of_resource(key, spec, &self.tenancy, token.as_ref())
            .map_err(|invalid| Fault::stalled(Reason::InvalidMessage, invalid.within("spec").to_string()))?;
        // A read that is denied names one right. The review names them all.
        let denial = match registered {
            Err(fault) if fault.is_denial() => Some(fault),
            registered => {
                seen.registered = registered?;
                None
            }
        };
        let proxy_id = spec.bootstrapped();
        let home = tenancy_of_proxy(proxy_id.as_deref().unwrap_or_default(), spec, &self.tenancy);
        let (consul, identity) = (&consul.within(&home), proxy_id.as_ref().map(|id| home.qualify(id)));
        let route = carried.route.filter(|(address, _)| *address == spec.xds_address).map(|(_, route)| route);
        let reviewed = self.review(key, spec, &seen, consul, identity.as_deref(), route).await?;
        seen.route = reviewed.as_ref().and_then(|(_, route)| Some((spec.xds_address.clone(), route.clone().ok()?)));
        denial.map_or(Ok(()), Err)?;

        let as_read = seen.registered.clone();
        let bound = match (&reviewed, identity.as_ref().and_then(|identity| as_read.get(identity))) {
            (Some((review, Ok(route))), Some(proxy)) => {
                let approach = XdsConnector { consul, grpc: &self.grpc, spec, route: route.clone() };
                Bound::new(&approach, proxy, &options(spec, review))
            }
            _ => Bound::default(),
        };
        self.survey(key, waker, consul, (identity.as_deref(), &bound), &mut seen).await?;
        // What Consul has assigned is stored first, since a fault further on would end the pass.
        if !is_registered(key, &seen) || assignments(&seen) != seen.assigned {
            return Ok(seen);
        }
        if left_over(key, &seen).next().is_none() {
            let is_alone = seen.places.values().all(|(_, neighbours)| neighbours.is_empty())
                && seen.listeners.iter().all(|verdict| verdict.as_ref().is_ok_and(Vec::is_empty));
            self.patrol.watch_services(key, consul, &as_read, is_alone);
        }
        let Some((id, identity)) = proxy_id.zip(identity) else { return Ok(seen) };
        let proxy = link::as_proxy(&id, seen.registered.get(&identity))?;
        if let Some((review, route)) = reviewed {
            // The stream is tried with just what the file will hold.
            let consul = &consul.with_token(token.filter(|_| !self.is_token_private(spec)));
            let approach = XdsConnector { consul, grpc: &self.grpc, spec, route: route? };
            let link = self.admit(key, &approach, &review, proxy, carried.admission).await?;
            seen.bootstrap = Some(self.bootstrap(key, &approach, &review, proxy, &link).await?);
        }
        Ok(seen)
    }

    pub(crate) fn path(&self, key: &Key) -> PathBuf {
        self.output_dir.join(key.name.as_str()).join("envoy-bootstrap.json")
    }

    /// The files that the bootstrap is made from.
    pub(crate) fn inputs(&self, spec: &ProxySpec) -> impl Iterator<Item = PathBuf> {
        let settings = self.consul.settings();
        let token = spec.token.as_ref().map_or(settings.token_file.clone(), |name| self.tokens.secrets.path(name));
        let ca = self.grpc.ca(&self.consul).map(Path::to_owned);
        [token, ca, settings.client_cert.clone(), settings.client_key.clone()].into_iter().flatten()
    }

    /// By identity: the wanted and the stale ones, and any others that have the resource's mark.
    pub(crate) async fn registered(
        &self,
        goal: &Goal<ProxySpec>,
        consul: &Consul,
    ) -> Result<BTreeMap<String, Registration>, Fault> {
        let last = goal.last_spec();
        let names: &BTreeMap<_, _> = &last.iter().flat_map(|spec| &spec.services).flat_map(Service::names).collect();
        let mut identities = goal.stale.clone();
        if last.is_none() {
            identities.extend(self.assignments(&goal.key).into_keys());
        }
        if let Some(spec) = goal.wanted() {
            identities.extend(self.identities_of(spec));
            identities.extend(spec.bootstrapped().map(|id| tenancy_of_proxy(&id, spec, &self.tenancy).qualify(&id)));
        }
        let by_id = try_join_all(identities.iter().map(async |identity| {
            let (tenancy, id) = Tenancy::split(identity);
            let name = names.get(id).map_or(id, String::as_str);
            let read = |consul: Consul| async move { consul.service_and_checks(id, name).await };
            let found = if last.is_none() || goal.stale.contains(identity) {
                empty_if_enterprise_only(self.tokens.by_any(&consul.within(&tenancy), None, read).await)
            } else {
                read(consul.within(&tenancy)).await
            };
            Ok::<_, Fault>(found?.map(|found| (identity.clone(), found)))
        }));
        let (by_id, by_mark) = futures::join!(by_id, self.marked(goal, consul));
        let by_id = by_id?;
        Ok(by_mark?.into_iter().chain(by_id.into_iter().flatten()).collect())
    }

    /// If the record was lost, only the marks in Consul tell what an earlier spec registered. The agent goes through
    /// all its services for them, so this is asked once and not at each resync.
    async fn marked(&self, goal: &Goal<ProxySpec>, consul: &Consul) -> Result<Vec<(String, Registration)>, Fault> {
        if self.patrol.has_settled(&goal.key) {
            return Ok(Vec::new());
        }
        let spec = goal.last_spec();
        let of_services =
            spec.iter().flat_map(|spec| spec.services.iter().map(|one| tenancy_of(one, spec, &self.tenancy)));
        let mut tenancies = BTreeSet::from_iter(of_services);
        if tenancies.is_empty() {
            tenancies.insert(spec.map(ProxySpec::tenancy).unwrap_or_default().or(&self.tenancy));
        }
        let mut all = Vec::new();
        for tenancy in tenancies {
            let list = |consul: Consul| async move { consul.services_marked(RESOURCE, goal.key.name.as_str()).await };
            let listed = match goal.wanted() {
                Some(_) => list(consul.within(&tenancy)).await,
                None => empty_if_enterprise_only(self.tokens.by_any(&consul.within(&tenancy), None, list).await),
            };
            all.extend(listed?.into_iter().map(|found| (tenancy.qualify(&found.id), found)));
        }
        Ok(all)
    }

    /// Fails unless the token will do. For a proxy that gets a bootstrap, it also finds the gRPC port.
    async fn review(
        &self,
        key: &Key,
        spec: &ProxySpec,
        seen: &Seen,
        consul: &Consul,
        identity: Option<&str>,
        known_route: Option<GrpcEndpoint>,
    ) -> Result<Option<(Review, Result<GrpcEndpoint, Fault>)>, Fault> {
        let needs = Vec::from_iter(seen.wanted.iter().flat_map(Wanted::needs));
        let Some(identity) = identity else {
            return Review::new(consul, needs, None).await?.check_rights(true, None).map(|()| None);
        };
        let expected = seen.wanted.iter().flat_map(Wanted::parts).find(|(known, _)| known == identity);
        let is_registrar = expected.is_some();
        // Central configuration shows only in what is registered.
        let found = seen.registered.get(identity).filter(|_| !is_registrar || is_registered(key, seen));
        let proxy = found.or(expected.map(|(_, expected)| expected)).filter(|proxy| proxy.proxy.is_some());
        if needs.is_empty() && proxy.is_none() {
            return Ok(None);
        }

        let route = async {
            match known_route {
                Some(route) => Ok(route),
                None => self.grpc.endpoint(consul, spec.xds_address.as_ref()).await,
            }
        };
        let (review, route) = futures::join!(Review::new(consul, needs, proxy), route);
        let review = review?;
        if review.acls_are_on() && self.is_token_private(spec) && consul.token().await?.is_some() {
            let problem = "the proxy names no `token`, and the service's own may not go into its bootstrap";
            return Err(Fault::stalled(Reason::TokenMissing, problem).with_hint(
                "Put a token for this proxy in a file in `--secrets-dir`, and give that file's name as `token`. Or start the service with `--share-token`, which gives its own to every such Envoy",
            ));
        }
        review.check_rights(is_registrar, route.as_ref().err())?;
        Ok(Some((review, route)))
    }

    /// Whether the token in use is the service's own, and must stay with it.
    fn is_token_private(&self, spec: &ProxySpec) -> bool {
        spec.token.is_none() && !self.shares_token
    }

    /// Opens the proxy's stream, unless the same proxy was let in before by a Consul that logs each stream as an error.
    async fn admit(
        &self,
        key: &Key,
        approach: &XdsConnector<'_>,
        review: &Review,
        proxy: &Registration,
        earlier: Option<Admission>,
    ) -> Result<XdsConnection, Fault> {
        let token = approach.consul.token().await?;
        let inputs = (&approach.route.address, &approach.route.agent, approach.spec, &proxy.fields, review);
        let inputs = sha256(format!("{inputs:?}{}", token.as_ref().map_or("", ExposeSecret::expose_secret)).as_bytes());
        let link = match earlier.filter(|earlier| earlier.inputs == inputs).map(|earlier| earlier.xds) {
            Some(Xds::V3) => {
                let (opened, ()) =
                    futures::try_join!(approach.open(ProbeDepth::Connection), approach.consul.check_connect())?;
                opened.0
            }
            known => {
                review.admit(approach, Candidate { proxy, node_name: None, awaits_resources: known.is_none() }).await?
            }
        };
        self.patrol.carry(key, |carried| carried.admission = Some(Admission { inputs, xds: link.xds }));
        Ok(link)
    }

    async fn bootstrap(
        &self,
        key: &Key,
        XdsConnector { consul, spec, .. }: &XdsConnector<'_>,
        review: &Review,
        proxy: &Registration,
        link: &XdsConnection,
    ) -> Result<Bootstrap, Fault> {
        let token = consul.token().await?;
        let text = envoy::render(proxy, link, token.as_ref(), &options(spec, review), &self.environment)?;
        let mut private = Vec::new();
        // An Envoy that sees the gRPC port elsewhere than the service does is known to be in another network.
        if spec.probe_address.is_none() {
            private.push(Listener::new("the admin interface", spec.admin()));
            private.extend(proxy.upstream_listeners().unwrap_or_default());
        }
        let mut warnings = link::warnings(consul, link).await;
        warnings.extend(review.warning().into_iter().chain(self.claims.share(key, &private)));
        let consul_version = link.route.agent.as_ref().map(|agent| agent.version.clone());
        let result = ProxyResult {
            proxy_id: Some(proxy.id.clone()),
            xds: Some(link.xds),
            consul_version,
            ..ProxyResult::default()
        };
        Ok(Bootstrap { text, result, warnings })
    }
}
