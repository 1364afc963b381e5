//! The Consul client, against an agent that serves HTTPS.

use pillion_local::provision::ENVOY;
use pillion_local::{Port, command};
use pillion_tests::subjects::{Bootstrap, Form};
use pillion_tests::{Authority, Subject, World, assert_has, program, run};
use serde_json::Value;

#[tokio::test]
async fn each_tls_fault_is_named_and_the_right_settings_get_through() {
    let (mut world, https) = (World::new().await, Port::reserve().unwrap());
    let ca = Authority::new(&world.path("ca.pem"));
    Authority::new(&world.path("other.pem"));
    ca.issue(&world.path("agent"), "agent.test", 2020);
    ca.issue(&world.path("client"), "client.test", 2100);
    world.agent.config["ports"]["https"] = https.number.into();
    world.agent.config["verify_incoming_https"] = true.into();
    for (setting, file) in [("ca_file", "ca.pem"), ("cert_file", "agent.pem"), ("key_file", "agent.key")] {
        world.agent.config[setting] = world.path(file).to_str().into();
    }
    world.agent.start().await.unwrap();

    // An empty value unsets a variable, as it does for Consul's own command.
    let attempt = async |world: &World, changes: &[(&str, &str)], word: &str| -> Value {
        let mut service =
            world.service("bootstrap", &["bootstrap"]).with("CONSUL_HTTP_ADDR", format!("https://{}", https.address()));
        for (variable, file) in
            [("CONSUL_CACERT", "ca.pem"), ("CONSUL_CLIENT_CERT", "client.pem"), ("CONSUL_CLIENT_KEY", "client.key")]
        {
            service = service.with(variable, world.path(file).display());
        }
        let service =
            changes.iter().fold(service.with("CONSUL_TLS_SERVER_NAME", "agent.test"), |service, (name, value)| {
                service.with(name, value)
            });
        let _running = service.up().await;
        world.bus.apply_until(Bootstrap::KEY, &Bootstrap::spec(Form::First), word).await
    };
    assert_has(&attempt(&world, &[], "CertificateExpired").await["message"], "expired on 2020-01-01");
    ca.issue(&world.path("agent"), "agent.test", 2100);
    world.agent.start().await.unwrap();

    attempt(&world, &[("CONSUL_CACERT", world.path("other.pem").to_str().unwrap())], "CertificateUntrusted").await;
    attempt(&world, &[("CONSUL_CACERT", world.path("absent.pem").to_str().unwrap())], "FileError").await;
    attempt(&world, &[("CONSUL_TLS_SERVER_NAME", "")], "CertificateNameMismatch").await;
    attempt(&world, &[("CONSUL_CLIENT_CERT", ""), ("CONSUL_CLIENT_KEY", "")], "ClientCertificateRequired").await;
    attempt(&world, &[("CONSUL_HTTP_ADDR", &https.address().to_string())], "SchemeMismatch").await;
    attempt(&world, &[("CONSUL_HTTP_ADDR", &format!("https://{}", world.consul.address))], "SchemeMismatch").await;

    attempt(&world, &[], "ready").await;
    let _plain = world
        .service("bootstrap", &["bootstrap"])
        .with("CONSUL_GRPC_CACERT", world.path("ca.pem").display())
        .up()
        .await;
    let mut spec = Bootstrap::spec(Form::First);
    spec["xds"] = "v3".into();
    let path = world.bus.apply_until(Bootstrap::KEY, &spec, "ready").await["result"]["path"].take();
    assert_has(std::fs::read_to_string(path.as_str().unwrap()).unwrap(), "BEGIN CERTIFICATE");
    let mut envoy = command(program(&ENVOY));
    envoy.args(["--mode", "validate", "--config-path", path.as_str().unwrap()]);
    run(envoy, b"").await.exits(0);
}
