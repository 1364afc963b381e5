//! Every failure gets its reason and heals, and `pillion doctor` finds the same.

use pillion_tests::failures::Trial;
use pillion_tests::subjects::{Bootstrap, Form};
use pillion_tests::{Run, Subject, World, assert_has, pillion, run};
use serde_json::json;

macro_rules! trials {
    ($($name:ident = $trial:ident;)*) => {$(
        #[tokio::test]
        async fn $name() {
            Trial::default().$trial().await;
        }
    )*};
}

trials! {
    each_hint_about_a_token_can_be_pasted_into_a_policy = tokens;
    faults_of_the_agent_and_of_a_registration_are_named_and_heal = agent;
    a_cluster_with_no_leader_is_named_and_heals = no_leader;
    a_client_agent_with_no_servers_or_over_its_rate_is_named_and_heals = client_agents;
    a_good_token_is_not_blamed_for_missing_servers = client_agents_with_acls;
    too_many_connections_are_named_and_heal = connections;
    a_bad_certificate_is_named_by_its_subject_and_heals = certificates;
    a_wrong_scheme_or_port_is_named_and_heals = ports;
}

#[tokio::test]
async fn a_certificate_that_is_about_to_expire_is_a_warning_until_it_is_renewed() {
    let mut world = World::new().await;
    let (ca, https) = world.serve_https();
    ca.issue_expiring(&world.path("agent"), "agent.test");
    world.agent.start().await.unwrap();
    let service =
        world.service("bootstrap", &["bootstrap"]).with("CONSUL_HTTP_ADDR", format!("https://{}", https.address()));
    let service =
        service.with("CONSUL_CACERT", world.path("ca.pem").display()).with("CONSUL_TLS_SERVER_NAME", "agent.test");
    // An empty value unsets a variable, as it does for Consul's own command.
    let _bootstrap = service.with("CONSUL_CLIENT_CERT", "").with("CONSUL_GRPC_ADDR", "").up().await;
    let warnings =
        world.bus.apply_until(Bootstrap::KEY, &Bootstrap::spec(Form::First), "ready").await["warnings"].take();
    for (warning, port) in [(&warnings[0], https.address()), (&warnings[1], world.agent.grpc_address())] {
        assert_eq!(warning["reason"], "CertificateExpiring");
        assert_has(&warning["message"], &format!("at {port} (`CN=agent.test`) expires on"));
    }
    ca.issue(&world.path("agent"), "agent.test", 2100);
    world.agent.start().await.unwrap();
    world
        .bus
        .status_where(Bootstrap::KEY, |status| status["state"] == "ready" && status["warnings"] == json!([]))
        .await;
}

async fn doctor(world: &World, arguments: &str) -> Run {
    let mut command = pillion();
    command.arg("doctor").args(arguments.split_whitespace()).current_dir(world.directory());
    command.env("CONSUL_HTTP_ADDR", &world.to_consul.address);
    run(command, b"").await
}

fn verdicts(run: &Run) -> String {
    let word = |finding: &serde_json::Value| {
        format!("{}:{}", finding["check"], finding.get("reason").unwrap_or(&finding["verdict"])).replace('"', "")
    };
    run.json().as_array().unwrap().iter().map(word).collect::<Vec<_>>().join(" ")
}

#[tokio::test]
async fn the_doctor_goes_step_by_step_stops_at_the_cause_and_changes_nothing() {
    let mut world = World::new().await;
    assert_eq!(
        verdicts(&doctor(&world, "-o json").await.exits(1)),
        "agent:ConsulUnreachable leader:skipped token:skipped connect:skipped grpc:skipped"
    );
    let (ca, https) = world.serve_https();
    ca.issue_expiring(&world.path("agent"), "127.0.0.1");
    world.start_with_acls().await;
    world.consul.put("agent/service/register", &Bootstrap::spec(Form::First)["services"][0]).await;
    let asked = "--token-file secrets/t --ca-file ca.pem --proxy-id web-sidecar-proxy --service web";

    world.write("secrets/t", "0f0e0d0c-0b0a-4908-8706-05040302dead");
    assert_has(
        verdicts(&doctor(&world, &format!("{asked} -o json")).await.exits(1)),
        "token:TokenNotFound connect:skipped",
    );
    let token = world.token("t", r#"service_prefix "" { policy = "read" } agent_prefix "" { policy = "read" }"#).await;
    let weak = doctor(&world, asked).await.exits(1);
    assert_has(&weak.out, r#"hint: Add to the token's policy: `service "web" { policy = "write" }`"#);
    assert_has(&weak.err, "2 checks failed");
    assert!(!weak.out.contains(token["SecretID"].as_str().unwrap()));

    world.token("t", &crate::bootstrap::rules("web")).await;
    let over_tls = doctor(&world, &format!("{asked} -o json --http-addr https://{}", https.address())).await.exits(0);
    assert_eq!(
        verdicts(&over_tls),
        "agent:ok certificate:CertificateExpiring certificate:ok leader:ok token:ok connect:ok grpc:ok \
         certificate:CertificateExpiring service:ok proxy:ok traffic:ServiceUnhealthy",
        "no Envoy runs, so the sidecar's check is critical"
    );
    let reads = world.to_consul.count("GET /v1/") + world.to_consul.count("POST /v1/internal/acl/authorize");
    assert_eq!(world.to_consul.count(" /v1/"), reads);
}
