//! Entries in the files and folders that people keep.

use pillion_tests::{World, assert_has};
use serde_json::{Value, json};

use super::*;

const DEFAULTS: &str = "Kind = \"service-defaults\"\nName = \"api\"\nProtocol = \"http\"\nMeta { team = \"shop\" }\n";
const RESOLVER: &str = r#"kind = "service-resolver"
name = "api"
subsets "v1" { filter = <<EOT
Service.Meta.v == 1
EOT
}
subsets "v2" { only_passing = true }
"#;
const AGENT: &str = r#"datacenter = "dc1"
config_entries { bootstrap = [{ kind = "proxy-defaults", name = "global", config { protocol = "http" } }] }"#;
const KUBERNETES: &str = "apiVersion: v1
kind: Service
metadata: {name: api}
spec: {ports: [{port: 80}]}
---
apiVersion: consul.hashicorp.io/v1alpha1
kind: ServiceSplitter
metadata: {name: api, namespace: shop}
spec:
  splits:
    - {weight: 90, serviceSubset: v1}
    - {weight: 10, serviceSubset: v2}
---
apiVersion: consul.hashicorp.com/v1alpha1
kind: IngressGateway
metadata: {name: edge}
spec:
  listeners: [{port: 8080, protocol: http, services: [{name: api, hosts: [shop.test]}]}]
";
const OTHERS: [(&str, &str); 5] = [
    ("ci.yml", "name: ci\non: [push]\njobs:\n  test:\n    script: !reference [setup, script]\n"),
    ("web.nomad.hcl", "job \"web\" {\n  datacenters = var.datacenters\n}\n"),
    ("policy.hcl", "service \"web\" { policy = \"write\" }\n"),
    ("web.json", r#"{"service": {"name": "web", "port": 80}}"#),
    ("compose.yaml", "name: shop\nservices: {web: {image: web}}\n"),
];

fn write_repository(world: &World) {
    std::fs::create_dir(world.path("repo")).unwrap();
    let entries =
        [("defaults.hcl", DEFAULTS), ("resolver.hcl", RESOLVER), ("agent.hcl", AGENT), ("a-k8s.yaml", KUBERNETES)];
    entries.into_iter().chain(OTHERS).for_each(|(name, text)| world.write(&format!("repo/{name}"), text));
}

#[tokio::test]
async fn a_repository_of_mixed_entries_and_other_files_is_applied() {
    let (world, _writer) = start().await;
    write_repository(&world);
    let run = cli(&world, "apply -f repo --wait", "").await.exits(0);
    assert_has(&run.err, "passed over 5 files");
    assert_has(&run.err, "passed over 1 other document");
    assert!(!run.err.contains("warning"), "{}", run.err);
    let all = stored(&world.consul).await;
    let names = [
        "ingress-gateway.edge",
        "proxy-defaults.global",
        "service-defaults.api",
        "service-resolver.api",
        "service-splitter.api",
    ];
    assert_eq!(Vec::from_iter(all.keys()), names);
    assert_eq!(
        all["service-resolver.api"]["Subsets"],
        json!({"v1": {"Filter": "Service.Meta.v == 1\n"}, "v2": {"OnlyPassing": true}})
    );
    assert_eq!(world.bus.status("ingress.dc1.edge").await.unwrap()["warnings"], json!([]));

    assert_has(cli(&world, "apply -f repo --prune -l repo=a", "").await.exits(2).err, "ci.yml holds no resources");
    let excludes = String::from_iter(OTHERS.map(|(name, _)| format!(" --exclude {name}")));
    cli(&world, &format!("apply -f repo --prune -l repo=a --wait{excludes}"), "").await.exits(0);
    cli(&world, "validate -f repo/policy.hcl", "").await.exits(2);
}

#[tokio::test]
async fn a_broken_entry_or_resource_in_a_folder_is_still_an_error() {
    let world = World::new().await;
    write_repository(&world);
    let custom = |kind: &str, rest: &str| {
        format!("apiVersion: consul.hashicorp.com/v1alpha1\nkind: {kind}\nmetadata: {{name: a}}\n{rest}")
    };
    for (name, text, words) in [
        ("z.hcl", DEFAULTS.replace("\"api\"", "\"api"), "z.hcl: bad HCL on line 2"),
        ("z.hcl", DEFAULTS.replace("Kind", "Knd"), "z.hcl:1"),
        ("z.hcl", DEFAULTS.replace("Name", "Nmae"), "needs a `Name`"),
        ("z.hcl", DEFAULTS.into(), "already declared"),
        ("z.hcl", AGENT.replace("global", "mine"), "z.hcl:2: config_entries.bootstrap[0].Name"),
        ("z.hcl", AGENT.replace("bootstrap", "bootstap"), "only `bootstrap`"),
        ("z.json", r#"{"Kind": "mesh",}"#.into(), "bad JSON"),
        ("z.yaml", "knd: proxy\nscope: n1\nname: web\nspec: {}".into(), "missing field `kind`"),
        ("z.yaml", custom("ServiceDefault", "spec: {}"), "is it a service-defaults?"),
        ("z.yaml", custom("ServiceDefaults", "spec:\nprotocol: http"), "`protocol` is outside `spec`"),
        ("z.yaml", custom("ServiceIntentions", "spec: {}"), "destination.name"),
        ("z.yaml", custom("ServiceDefaults", "spec:\n  protocol: {{ protocol }}"), "template"),
    ] {
        let path = format!("repo/{name}");
        world.write(&path, text);
        assert_has(cli(&world, "validate -f repo", "").await.exits(2).err, words);
        std::fs::remove_file(world.path(&path)).unwrap();
    }
}

#[tokio::test]
async fn custom_resources_lose_what_is_only_for_kubernetes() {
    let world = World::new().await;
    let custom = |kind: &str, spec: Value| json!({"apiVersion": "consul.hashicorp.com/v1alpha1", "kind": kind, "metadata": {"name": "mesh"}, "spec": spec});
    let list = json!({"apiVersion": "v1", "kind": "List", "items": [
        custom("Mesh", json!({"tls": {"incoming": {"tlsMinVersion": "TLSv1_2"}}})),
        custom("ServiceIntentions", json!({"destination": {"name": "api"}, "sources": [{"name": "web", "action": "allow"}]})),
        custom("TerminatingGateway", json!({"deployment": {"gatewayName": "out"}, "services": [{"name": "db", "secretRef": {}}]})),
        custom("PeeringDialer", json!({})),
    ]});
    let read = cli(&world, "validate -f - -o json", list).await.exits(0).json();
    let expected = json!([
        {"Kind": "mesh", "Name": "mesh", "TLS": {"Incoming": {"TLSMinVersion": "TLSv1_2"}}},
        {"Kind": "service-intentions", "Name": "api", "Sources": [{"Name": "web", "Action": "allow"}]},
        {"Kind": "terminating-gateway", "Name": "out", "Services": [{"Name": "db"}]},
    ]);
    assert_eq!(Value::from_iter(read.as_array().unwrap().iter().map(|one| one["spec"]["entry"].clone())), expected);
}

/// Gives a file as other editors and other habits would leave it. Only the case of Consul's own keys changes.
pub(super) fn other_ways_to_save(text: &str) -> Vec<Vec<u8>> {
    let keys = [
        "Kind",
        "Name",
        "Protocol",
        "Splits",
        "Weight",
        "Routes",
        "Subsets",
        "Sources",
        "Action",
        "Listeners",
        "Port",
        "Services",
    ];
    let recased = |change: fn(&str) -> String| {
        // The keys in a proxy's `Config` and in an extension's `Arguments` are the user's own.
        let own_keys = ["Config", "config", "Arguments"].iter().filter_map(|key| text.find(key)).min();
        let (text, rest) = text.split_at(own_keys.unwrap_or(text.len()));
        let line = |line: &str| {
            let start = line.len() - line.trim_start_matches([' ', '\t', '"']).len();
            let word = line[start..].split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
            let is_consuls = keys.iter().any(|key| key.eq_ignore_ascii_case(word));
            if is_consuls {
                format!("{}{}{}", &line[..start], change(word), &line[start + word.len()..])
            } else {
                line.into()
            }
        };
        (String::from_iter(text.split_inclusive('\n').map(line)) + rest).into_bytes()
    };
    let crlf = text.replace("\r\n", "\n").replace('\n', "\r\n");
    let utf16 = format!("\u{feff}{crlf}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    vec![format!("\u{feff}{text}").into(), crlf.into(), utf16, recased(str::to_uppercase), recased(str::to_lowercase)]
}

#[tokio::test]
async fn an_entry_is_the_same_with_other_line_ends_a_byte_order_mark_or_another_letter_case() {
    let world = World::new().await;
    for (name, text) in [("a.hcl", DEFAULTS), ("a.hcl", RESOLVER), ("a.hcl", AGENT), ("a.yaml", KUBERNETES)] {
        let read = async |bytes: &[u8]| {
            world.write(name, bytes);
            cli(&world, &format!("validate -o json -f {name}"), "").await.exits(0).json()
        };
        let clean = read(text.as_bytes()).await;
        let shouted = text.replace("service-", "Service-").replace("ServiceSplitter", "SERVICESPLITTER");
        for form in other_ways_to_save(text).into_iter().chain([shouted.into()]) {
            assert_eq!(read(&form).await, clean, "{}", String::from_utf8_lossy(&form));
        }
    }
}
