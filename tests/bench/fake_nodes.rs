//! Fake CSI nodes of the plugin `disk`, since 1,000 real ones cannot be run. They publish whatever they are told to.

use std::collections::HashMap;

use futures::StreamExt;
use pillion_tests::Client;
use serde_json::{Value, json};

#[derive(Default)]
struct Node {
    reports: Vec<Value>,
    /// Kept, so that the fakes take little of the time that is measured.
    survey: Option<Vec<u8>>,
}

fn packed(answer: &Value) -> Vec<u8> {
    rmp_serde::to_vec_named(answer).unwrap()
}

impl Node {
    fn answer(&mut self, name: &str, mut request: Value) -> Vec<u8> {
        let machine = json!({"boot": name, "state_id": 1, "node_id": null});
        if let Some(claim) = request["describe"]["claim"].as_str() {
            let target = format!("/var/lib/pillion/csi-node/volumes/disk/claims/{claim}-0123abcd");
            return packed(&json!({"Ok": {"machine": machine, "session": 1, "target_path": target}}));
        }
        if let Some(order) = request.get_mut("act") {
            let mut tenancy = order["tenancy"].take();
            tenancy["node"]["claims"][order["task"]["claim"].as_str().unwrap()]["publish"] = "up".into();
            self.reports.push(json!({"fence": order["fence"], "tenancy": tenancy, "lost": []}));
            self.survey = None;
            return packed(&json!({"ended": {"Ok": null}}));
        }
        assert!(request["survey"].is_object(), "{request}");
        let survey =
            || packed(&json!({"Ok": {"machine": machine, "session": 1, "reports": self.reports, "strays": []}}));
        self.survey.get_or_insert_with(survey).clone()
    }
}

/// Answers for `node-0` and onwards, for ever.
pub(crate) async fn serve(bus: Client, count: usize) {
    let mut nodes: HashMap<_, _> = (0..count).map(|index| (format!("node-{index}"), Node::default())).collect();
    let mut calls = bus.0.subscribe("pillion.rpc.csi.disk.>").await.unwrap();
    while let Some(call) = calls.next().await {
        // A nudge wants no answer.
        let Some(reply) = &call.reply else { continue };
        let answers = match call.subject.rsplit('.').next().unwrap() {
            "roll-call" => nodes.keys().map(|name| packed(&json!(name))).collect(),
            name => vec![nodes.get_mut(name).unwrap().answer(name, rmp_serde::from_slice(&call.payload).unwrap())],
        };
        for answer in answers {
            bus.0.publish(reply.clone(), answer.into()).await.unwrap();
        }
    }
}
