use pillion_schemas::kinds::proxy::Check;
use serde_json::{Value, json};

use super::*;
use crate::ports::PortUsage;
use crate::reconciler::seen::RenderedBootstrap;

const SIDECAR: &str = "web-sidecar-proxy";

fn spec_with(sidecar: Value) -> ProxySpec {
    let service = json!({"name": "web", "port": 8080, "connect": {"sidecar_service": sidecar}});
    serde_json::from_value(json!({"services": [service]})).unwrap()
}

fn spec() -> ProxySpec {
    spec_with(json!({}))
}

fn registration(fields: Value) -> Registration {
    Registration::from_fields(serde_json::from_value(fields).unwrap()).unwrap()
}

/// Describes an agent that holds nothing.
fn empty(spec: &ProxySpec) -> Seen {
    let desired = DesiredService::marked(&"proxy.n1.web".parse().unwrap(), spec, &Tenancy::default(), None).unwrap();
    Seen { resource: "web".into(), desired, ..Seen::default() }
}

/// Describes a resource that has converged, and whose sidecar got port 21000 from Consul.
fn converged(spec: &ProxySpec) -> Seen {
    let mut seen = empty(spec);
    seen.registered = seen.expected().map(|(identity, expected)| (identity, expected.clone())).collect();
    edit(&mut seen, SIDECAR, |sidecar| sidecar["Port"] = 21000.into());
    seen.assignments = seen.current_assignments();
    seen.file = Some(b"{}".into());
    seen.bootstrap = Some(RenderedBootstrap { text: "{}".into(), ..Default::default() });
    list(&mut seen, &[]);
    seen
}

fn edit(seen: &mut Seen, identity: &str, change: impl FnOnce(&mut Value)) {
    let found = seen.registered.get_mut(identity).unwrap();
    let mut fields = json!(found.fields);
    change(&mut fields);
    *found = Registration { checks: found.checks.clone(), ..registration(fields) };
}

/// Has the agent list services with these names on port 21000.
fn list(seen: &mut Seen, names: &[&str]) {
    let listed =
        Vec::from_iter(names.iter().map(|name| registration(json!({"ID": "other", "Service": name, "Port": 21000}))));
    let sidecar = &seen.desired[0].expected[1];
    let usage = PortUsage::among(&listed, sidecar, seen.port_of(SIDECAR, sidecar)).unwrap();
    seen.ports.insert(SIDECAR.into(), usage);
}

fn steps(spec: Option<&ProxySpec>, seen: &Seen) -> Vec<Step> {
    let Ok(Plan::Do(steps)) = plan(spec, seen) else { panic!("the plan has no steps") };
    steps
}

fn logged(spec: Option<&ProxySpec>, seen: &Seen) -> Vec<String> {
    steps(spec, seen).iter().map(Step::to_string).collect()
}

fn reason(spec: &ProxySpec, seen: &Seen) -> Option<Reason> {
    plan(Some(spec), seen).err().map(|fault| fault.reason)
}

#[test]
fn a_converged_proxy_is_ready_with_the_hash_of_its_file() {
    let Ok(Plan::Ready(result, warnings)) = plan(Some(&spec()), &converged(&spec())) else { panic!("not ready") };
    assert_eq!((result.sha256, warnings.len()), (Some(sha256(b"{}")), 0));
}

#[test]
fn a_new_proxy_is_registered_then_its_port_is_stored_then_its_file_is_written() {
    let spec = &spec();
    assert_eq!(logged(Some(spec), &empty(spec)), ["register `web`"]);
    let mut seen = Seen { assignments: Assignments::new(), file: None, ..converged(spec) };
    let [Step::StoreAssignments(stored)] = &steps(Some(spec), &seen)[..] else { panic!("nothing is stored") };
    assert_eq!(stored[SIDECAR].port, Some(21000));
    seen.assignments = stored.clone();
    assert_eq!(logged(Some(spec), &seen), ["write the bootstrap"]);
}

#[test]
fn a_service_without_the_resources_mark_is_neither_taken_over_nor_removed() {
    let mut seen = converged(&spec());
    for identity in ["web", SIDECAR] {
        edit(&mut seen, identity, |service| service["Meta"] = json!({}));
    }
    assert_eq!(reason(&spec(), &seen), Some(Reason::Conflict));
    let deleted = Seen { resource: seen.resource, registered: seen.registered, ..Seen::default() };
    assert!(matches!(plan(None, &deleted), Ok(Plan::Gone)));
}

#[test]
fn an_added_field_is_drift_unless_it_is_there_right_after_a_registration() {
    let mut seen = converged(&spec());
    edit(&mut seen, SIDECAR, |sidecar| sidecar["Proxy"]["Config"] = json!({"protocol": "grpc"}));
    assert_eq!(logged(Some(&spec()), &seen), ["register `web`, for fields that were added to it"]);
    seen.just_registered.insert(SIDECAR.into());
    assert_eq!(logged(Some(&spec()), &seen), ["store what Consul has assigned"]);
}

#[test]
fn maintenance_is_stored_before_a_repair_and_put_back_even_after_a_crash() {
    let mut seen = converged(&spec());
    edit(&mut seen, "web", |service| service["Port"] = 1.into());
    let check = Check { id: "_service_maintenance:web".into(), notes: "disk".into(), ..Check::default() };
    seen.registered.get_mut("web").unwrap().checks.push(check);
    let planned = steps(Some(&spec()), &seen);
    let [Step::StoreAssignments(stored), Step::Register { .. }, Step::KeepInMaintenance(..)] = &planned[..] else {
        panic!("the steps are not in that order")
    };
    let after_crash = Seen { assignments: stored.clone(), ..converged(&spec()) };
    assert!(matches!(&steps(Some(&spec()), &after_crash)[..], [Step::KeepInMaintenance(_, why)] if why == "disk"));
}

#[test]
fn a_lost_sidecar_asks_for_its_old_port_only_if_that_is_known_to_be_free() {
    let port_asked_for = |occupants: &[&str], may_miss_occupants| {
        let mut seen = Seen { registered: Default::default(), may_miss_occupants, ..converged(&spec()) };
        list(&mut seen, occupants);
        let [Step::Register { service, .. }] = &steps(Some(&spec()), &seen)[..] else { panic!("no registration") };
        service.sidecar().unwrap().port
    };
    assert_eq!(port_asked_for(&[], false), Some(21000));
    assert_eq!([port_asked_for(&["db"], false), port_asked_for(&[], true)], [None, None]);
}

#[test]
fn a_shared_port_is_given_up_if_consul_chose_it_and_is_a_fault_if_the_spec_names_it() {
    let mut seen = converged(&spec());
    list(&mut seen, &["db"]);
    assert_eq!(logged(Some(&spec()), &seen), ["take `web-sidecar-proxy` off a port that it shares", "register `web`"]);

    let named = &spec_with(json!({"port": 21000}));
    for mut seen in [empty(named), converged(named)] {
        list(&mut seen, &["db"]);
        assert_eq!(reason(named, &seen), Some(Reason::PortConflict));
    }
}

#[test]
fn a_leftover_instance_on_the_same_port_is_only_a_warning() {
    let named = &spec_with(json!({"port": 21000}));
    let mut seen = converged(named);
    list(&mut seen, &[SIDECAR]);
    assert!(matches!(plan(Some(named), &seen), Ok(Plan::Ready(_, warnings)) if warnings.len() == 1));
}

#[test]
fn a_renamed_service_is_removed_only_once_the_new_bootstrap_is_written() {
    let mut seen = converged(&spec());
    let old = registration(json!({"ID": "old", "Service": "old", "Meta": {RESOURCE_MARK: "web"}}));
    seen.registered.insert("old".into(), old);
    assert_eq!(logged(Some(&spec()), &seen), ["note what is to be removed", "deregister `old`"]);
    seen.file = None;
    assert_eq!(logged(Some(&spec()), &seen), ["write the bootstrap"]);
}

#[test]
fn a_deletion_removes_the_file_then_the_sidecar_then_the_service_and_the_assignments_last() {
    let mut seen = Seen { desired: Vec::new(), ..converged(&spec()) };
    assert_eq!(logged(None, &seen), ["remove the bootstrap"]);
    seen.file = None;
    assert_eq!(
        logged(None, &seen),
        ["note what is to be removed", "deregister `web-sidecar-proxy`", "deregister `web`"]
    );
    let Step::StoreRemovals(removals) = steps(None, &seen).remove(0) else { panic!("nothing is stored") };
    seen.registered.clear();
    seen.unconfirmed_removals = removals;
    assert_eq!(logged(None, &seen), ["see that what was removed stays away"]);
    seen.unconfirmed_removals.clear();
    assert!(matches!(&steps(None, &seen)[..], [Step::StoreAssignments(stored)] if stored.is_empty()));
    seen.assignments.clear();
    assert!(matches!(plan(None, &seen), Ok(Plan::Gone)));
}

#[test]
fn the_store_is_put_right_before_anything_is_registered() {
    let mut seen = Seen { removals_to_cancel: ["web".into()].into(), are_assignments_damaged: true, ..empty(&spec()) };
    assert!(matches!(&steps(Some(&spec()), &seen)[..], [Step::CancelRemovals(all)] if all.contains("web")));
    seen.removals_to_cancel.clear();
    assert!(matches!(&steps(Some(&spec()), &seen)[..], [Step::StoreAssignments(stored)] if stored.is_empty()));
}
