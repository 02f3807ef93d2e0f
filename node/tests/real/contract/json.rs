use std::collections::BTreeSet;

use expect_test::expect_file;
use serde_json::Value;

use crate::harness::{Swarm, eventually};

/// A line for each field, with its type.
fn shape(path: &str, value: &Value) -> BTreeSet<String> {
    let kind = match value {
        Value::Object(fields) => {
            return fields
                .iter()
                .flat_map(|(name, it)| shape(&format!("{path}.{name}"), it))
                .collect();
        }
        Value::Array(items) if !items.is_empty() => {
            return items.iter().flat_map(|it| shape(&format!("{path}[]"), it)).collect();
        }
        Value::Array(_) => "array",
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
    };
    [format!("  {path}: {kind}\n")].into()
}

#[test]
fn what_commands_print_as_json_has_the_fields_that_it_had() {
    let (swarm, mut text) = (Swarm::up(1, &[]), String::new());
    std::fs::create_dir(swarm.path("tree")).unwrap();
    std::fs::write(swarm.path("tree/n.jsonl"), "{\"n\": 1}\n").unwrap();
    std::fs::write(swarm.path("count.sql"), "SELECT COUNT(*) AS n FROM 'tree/n.jsonl'").unwrap();
    let endless = "SELECT SUM(value % 7) FROM range(1000000000000)";
    std::fs::write(swarm.path("endless.sql"), endless).unwrap();
    swarm.sql("CREATE STREAM s (n BIGINT) TIME n").ok();
    let mut job = String::new();
    for command in [
        "swarm ls",
        "settings",
        "status",
        "keys create k --prefix /tree",
        "keys ls",
        "put tree/n.jsonl /a --ttl 1d",
        "put -r tree /tree",
        "append /a tree/n.jsonl",
        "cp /a /b",
        "ls",
        "stat /a",
        "seal /a",
        "trim /a --before 1",
        "rm /b",
        "fsck",
        "run count.sql --detach",
        "jobs wait ID",
        "jobs show ID",
        "jobs ls",
        "run endless.sql --detach",
        "jobs cancel ID",
        "stream push s tree/n.jsonl",
        "stream watch s -n 1",
    ] {
        let typed = command.replace("ID", &job) + " --json";
        let printed = swarm.run(&Vec::from_iter(typed.split(' '))).json();
        if command.ends_with("--detach") {
            job = printed["id"].as_str().unwrap().into();
        }
        if command.contains("count.sql") {
            let state = || swarm.run(&["jobs", "show", &job, "--json"]).json()["state"].take();
            eventually("the job has ended", || state() == "succeeded");
        }
        // What a cancelled job has done by then is up to the machine. `jobs show` has its shape.
        if command != "jobs cancel ID" {
            text += &format!("{command}\n{}", String::from_iter(shape("", &printed)));
        }
    }
    expect_file!["json.txt"].assert_eq(&text);
}

/// Without its prose, on one line.
fn terms(value: &Value) -> String {
    match value {
        Value::Object(fields) if fields.contains_key("$ref") => {
            fields["$ref"].as_str().unwrap().rsplit('/').next().unwrap().into()
        }
        Value::Object(fields) => {
            let is_prose = |name: &str, it: &Value| {
                ["description", "summary"].contains(&name) && it.is_string()
            };
            let kept = fields.iter().filter(|(name, it)| !is_prose(name, it));
            format!(
                "{{{}}}",
                Vec::from_iter(kept.map(|(name, it)| format!("{name}: {}", terms(it)))).join(", ")
            )
        }
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(terms)).join(", ")),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

/// A line for each thing that lies so deep.
fn lines(path: &str, value: &Value, depth: usize) -> String {
    match value {
        Value::Object(fields) if depth > 0 && !fields.is_empty() => {
            let prose = ["description", "summary"];
            let fields = fields.iter().filter(|it| !prose.contains(&it.0.as_str()));
            fields.map(|(name, it)| lines(&format!("{path}{name} "), it, depth - 1)).collect()
        }
        Value::Array(items) if depth > 0 && items.iter().any(Value::is_object) => {
            items.iter().map(|it| lines(path, it, 0)).collect()
        }
        _ => format!("{path}{}\n", terms(value)),
    }
}

/// The tests of clients hold the routes to this description.
#[test]
fn the_http_api_is_described_as_it_was() {
    let api: Value =
        serde_json::from_str(include_str!("../../../src/gateway/http/openapi.json")).unwrap();
    expect_file!["openapi.txt"]
        .assert_eq(&(lines("", &api["paths"], 4) + &lines("", &api["components"], 4)));
}
