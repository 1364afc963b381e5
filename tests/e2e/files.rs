//! Resource files as people save them.

use pillion_local::Scratch;
use pillion_tests::{Run, World, assert_has, pillion, run};
use serde_json::json;

async fn validate(input: impl AsRef<[u8]>) -> Run {
    let mut command = pillion();
    command.args(["validate", "-f", "-", "-o", "json"]);
    run(command, input.as_ref()).await
}

const CLEAN: &str = "kind: claim\nscope: no\nname: dir.a\nspec:\n  volume: db\n  read_only: true\n";

#[tokio::test]
async fn every_way_of_saving_a_file_gives_the_same_resource() {
    let wanted =
        json!([{"kind": "claim", "scope": "no", "name": "dir.a", "spec": {"volume": "db", "read_only": true}}]);
    let utf16 = |unit: fn(u16) -> [u8; 2]| format!("\u{feff}{CLEAN}").encode_utf16().flat_map(unit).collect::<Vec<_>>();
    let forms: [Vec<u8>; 8] = [
        CLEAN.into(),
        format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")).into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        format!("---\n# nothing\n---\n{CLEAN}---\n").into(),
        "{kind: claim, scope: no, name: dir.a, spec: {<<: &base {volume: db}, read_only: true}}".into(),
        format!("{:#}", wanted[0]).replace("  ", "\t").into(),
        wanted.to_string().into(),
    ];
    for form in forms {
        assert_eq!(validate(&form).await.exits(0).json(), wanted, "{}", String::from_utf8_lossy(&form));
    }
}

#[tokio::test]
async fn a_quoted_port_and_a_protocol_in_capitals_change_nothing() {
    let world = World::new().await;
    let gateway = |port, protocol| {
        format!(
            "{{kind: ingress, scope: dc1, name: e, spec: {{entry: {{listeners: [{{port: {port}, protocol: {protocol}, services: [{{name: a}}]}}]}}}}}}"
        )
    };
    world.cli(&["apply", "-f", "-"], &gateway("80", "http")).await.exits(0);
    for port in ["'80'", "080"] {
        assert_has(world.cli(&["apply", "-f", "-"], &gateway(port, "HTTP")).await.exits(0).out, "unchanged");
    }
}

#[tokio::test]
async fn quoted_ports_deep_in_a_service_reach_consul_as_numbers() {
    let world = World::with_consul().await;
    let _runner = world.service("bootstrap", &["bootstrap"]).up().await;
    let upstream = json!({"destination_name": "db", "local_bind_port": "5432"});
    let proxy = json!({"local_service_port": "81", "upstreams": [upstream], "config": {"port": "7"}});
    let service = json!({"name": "web", "port": "80", "connect": {"sidecar_service": {"proxy": proxy}}});
    world.bus.apply_until("proxy.n1.web", &json!({"services": [service]}), "ready").await;
    let proxy = &world.consul.get("agent/service/web-sidecar-proxy").await["Proxy"];
    let ports = [&proxy["LocalServicePort"], &proxy["Upstreams"][0]["LocalBindPort"], &proxy["Config"]["port"]];
    assert_eq!(json!(ports), json!([81, 5432, "7"]));
}

#[tokio::test]
async fn a_problem_in_one_of_several_json_documents_has_its_line() {
    let claim = |name, field| {
        format!(r#"{{"kind": "claim", "scope": "n", "name": "dir.{name}",{field}"spec": {{"volume": "v"}}}}"#)
    };
    let text = [claim("a", ""), "null".into(), claim("b", "\n\"x\": 1,")].join("\n");
    assert_has(validate(text).await.exits(2).err, "<stdin>:4: x: unknown field");
}

#[tokio::test]
async fn one_bad_file_in_a_directory_keeps_the_others_from_being_sent() {
    let world = World::new().await;
    world.cli(&["setup"], "").await.exits(0);
    std::fs::create_dir(world.path("files")).unwrap();
    world.write("files/a.yaml", CLEAN);
    world.write("files/z.yaml", CLEAN.replace("  ", "\t"));
    let said = world.cli(&["apply", "-f", "files"], "").await.exits(2).err;
    ["files/z.yaml", "line 5", "tab"].iter().for_each(|words| assert_has(&said, words));
    assert_eq!(world.bus.stream("PILLION_DESIRED").await["state"]["messages"], 0);
}

#[tokio::test]
async fn every_problem_is_given_with_its_line() {
    let ingress = "kind: ingress\nscope: dc1\nname: e\nspec:\n  entry:\n    listeners:\n      - port: 1\n        services: [{name: a}]\n      - port: 2\n";
    let files = format!("{CLEAN}---\n---\n{}---\n{ingress}---\n{CLEAN}", CLEAN.replace("read_only", "readonly"));
    let said = validate(files).await.exits(2).err;
    assert_has(&said, "3 problems");
    assert_has(&said, "<stdin>:14: spec.readonly: unknown field `readonly`; did you mean `read_only`?");
    assert_has(&said, "<stdin>:24: spec.entry.Listeners[1]: a listener needs at least one");
    assert_has(&said, "<stdin>:26: claim no dir.a is already declared");
}

#[tokio::test]
async fn broken_and_hostile_files_are_refused_with_a_cause() {
    let bomb: String = (1..30).map(|n| format!("a{n}: &a{n} [*a{m}, *a{m}, *a{m}]\n", m = n - 1)).collect();
    for (input, cause) in [
        (b"".to_vec(), "no resources were found"),
        (b"kind: [image\n".into(), "line"),
        (b"kind: image\nname: caf\xe9\n".into(), "line 2 is not UTF-8"),
        (CLEAN.encode_utf16().flat_map(u16::to_le_bytes).collect(), "UTF-16 with no byte order mark"),
        (b"kind: image\nkind: proxy\n".into(), "kind"),
        (b"kind: image\nscope: !env NODE\n".into(), "line 2"),
        (b"kind: image\nscope: {{ node }}\n".into(), "line 2 has a template that was not filled in"),
        ("kind:\u{a0}image\nscope: a\n".into(), "line 1 has a no-break space"),
        (b"{kind: image, scope: 'a ', name: b, spec: {}}".into(), r"`a\u{20}` must be"),
        (b"just words".into(), "expected a map, found text"),
        (b"{kind: imag, scope: a, name: b, spec: {}}".into(), "did you mean `image`?"),
        (b"{kind: image, scope: a, name: b, spec: {versions: [1.20]}}".into(), "put numbers in quotes"),
        ("[".repeat(10_000).into(), "bad YAML"),
        (format!("a: {}{}", "[".repeat(40), "]".repeat(40)).into(), "nested deeper than 32 levels"),
        (CLEAN.replace("db", &"b".repeat(300_000)).into(), "over the limit of 256 KiB"),
        (vec![b' '; 65 << 20], "over the limit of 64 MiB"),
        (format!("a0: &a0 x\n{bomb}").into(), "bad YAML"),
    ] {
        assert_has(validate(input).await.exits(2).err, cause);
    }
}

#[tokio::test]
async fn a_slip_that_only_consul_could_refuse_is_valid_with_a_warning() {
    let proxy = "{kind: proxy, scope: a, name: b, spec: {services: [{name: b, tagz: [c]}]}}";
    let entry = "{kind: entry, scope: a, name: b, spec: {entry: {kind: service-defaults, name: b, protocol: htpp}}}";
    for (file, warning) in [(proxy, "tagz: the field is unknown; did you mean `Tags`?"), (entry, "`htpp` is none of")] {
        assert_has(validate(file).await.exits(0).err, warning);
    }
}

#[tokio::test]
async fn a_file_may_hold_thousands_of_resources() {
    let many: String =
        (0..3000).map(|index| format!("---\n{}", CLEAN.replace("dir.a", &format!("dir.a{index}")))).collect();
    assert_eq!(validate(many).await.exits(0).json().as_array().unwrap().len(), 3000);
}

#[tokio::test]
async fn files_past_the_total_are_refused_within_two_gigabytes() {
    let scratch = Scratch::new("pillion-").unwrap();
    let validate = async |files: &[(&str, &str)], flag: Option<&str>| {
        let directory = scratch.path().join(files[0].0).with_extension("");
        std::fs::create_dir_all(&directory).unwrap();
        files.iter().for_each(|(name, text)| std::fs::write(directory.join(name), text).unwrap());
        let mut command = pillion_local::command("prlimit");
        command.arg("--as=2000000000").arg(pillion().get_program());
        command.args(["validate", "-f"]).arg(directory).args(flag);
        run(command, b"").await
    };
    let resource = |name: &str| json!({"kind": "image", "scope": "a", "name": name, "spec": {}}).to_string();
    let dense = resource("a").repeat((64 << 20) / resource("a").len());
    let said = validate(&[("a.json", &dense), ("b.json", &dense), ("c.json", &dense)], None).await.exits(2).err;
    assert_has(&said, "a.json: with this file, the input is over the limit of 64 MiB, or of 1.5 million fields");
    assert!(!said.contains("b.json"), "{said}");

    let [first, second] = ["a", "b"].map(|name| resource(name) + &" ".repeat(33 << 20));
    let files = [("d.json", first.as_str()), ("e.json", &second)];
    assert_has(validate(&files, None).await.exits(2).err, "e.json: with this file");
    validate(&files, Some("--allow-large")).await.exits(0);

    let data = format!("{{\"points\": [{}0]}}", "0,".repeat(2_000_000));
    assert_has(
        validate(&[("data.json", &data), ("z.json", &resource("a"))], None).await.exits(0).err,
        "passed over 1 file",
    );
}

#[tokio::test]
async fn one_anchor_may_serve_every_resource_in_a_list() {
    let rest: String = (0..500).map(|index| format!("- {{<<: *base, name: n{index}}}\n")).collect();
    let list = format!("- &base {{kind: image, scope: a, name: first, spec: {{}}}}\n{rest}");
    assert_eq!(validate(list).await.exits(0).json().as_array().unwrap().len(), 501);
}
