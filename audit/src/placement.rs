//! Where a task group could be placed. It does no I/O.

use pillion_nomad_api::{Constraint, Group, Job, Node};

/// Returns `None` if the answer takes more of the scheduler than is copied here.
pub(crate) fn may_run(job: &Job, group: &Group, node: &Node) -> Option<bool> {
    let in_pool = matches!(job.node_pool.as_str(), "" | "all") || job.node_pool == node.node_pool;
    let in_datacenter = job.datacenters.iter().any(|pattern| matches(pattern, &node.datacenter));
    let constraints =
        job.constraints.iter().chain(&group.constraints).chain(group.tasks.iter().flat_map(|task| &task.constraints));
    let verdicts = Vec::from_iter(constraints.map(|constraint| holds(constraint, node)));
    if !in_pool || !in_datacenter || verdicts.contains(&Some(false)) {
        return Some(false);
    }
    (!verdicts.contains(&None)).then_some(true)
}

fn holds(Constraint { left, operator, right }: &Constraint, node: &Node) -> Option<bool> {
    let [left_value, right_value] =
        [left, right].map(|side| Some(node.interpolate(side)).filter(|value| !value.contains("${")));
    let is_equal = left_value.is_some() && left_value == right_value;
    match operator.as_str() {
        "=" | "==" | "is" => Some(is_equal),
        "!=" | "not" => Some(!is_equal),
        "is_set" => Some(left_value.is_some()),
        "is_not_set" => Some(left_value.is_none()),
        "distinct_hosts" | "distinct_property" => Some(true),
        // Nomad adds these constraints by itself, and any node that runs proxies is taken to meet them.
        _ if ["consul.", "nomad.", "vault.", "plugins.cni.", "os.signals"]
            .iter()
            .any(|name| left.starts_with(&format!("${{attr.{name}"))) =>
        {
            Some(true)
        }
        _ => None,
    }
}

/// In `pattern`, `*` stands for any text.
fn matches(pattern: &str, text: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = text.strip_prefix(start).and_then(|text| text.strip_suffix(end));
    between.and_then(|text| middle.split('*').try_fold(text, |text, part| Some(text.split_once(part)?.1))).is_some()
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_job_is_judged_only_where_it_could_run() {
        let node =
            from_value(json!({"Datacenter": "eu-west-1", "NodePool": "default", "Attributes": {"cpu.arch": "arm64"}}))
                .unwrap();
        let may = |datacenter: &str, pool: &str, [left, operator, right]: [&str; 3]| {
            let constraint = json!({"LTarget": left, "Operand": operator, "RTarget": right});
            let job = from_value(json!({"Datacenters": [datacenter], "NodePool": pool, "Constraints": [constraint]}))
                .unwrap();
            may_run(&job, &Group::default(), &node)
        };
        let any = ["", "distinct_hosts", "true"];
        assert_eq!([may("*", "all", any), may("eu-*-1", "default", any), may("*w*t*", "", any)], [Some(true); 3]);
        assert_eq!([may("us-*", "all", any), may("*", "gpu", any), may("eu-west-1*1", "", any)], [Some(false); 3]);
        assert_eq!(may("*", "", ["${attr.cpu.arch}", "=", "amd64"]), Some(false));
        assert_eq!(may("*", "", ["${meta.unset}", "!=", "x"]), Some(true));
        assert_eq!(may("*", "", ["${attr.cpu.arch}", "regexp", "^a"]), None);
    }
}
