use std::{
    fs,
    io::{BufRead, BufReader, Read},
};

use serde_json::json;

use crate::harness::{Background, Swarm, noise};

#[test]
fn a_file_of_many_extents_reads_back_whole_and_by_range() {
    let swarm = Swarm::up(3, &["extent_size=256KiB"]);
    let bytes = noise("big", 3_000_000);
    swarm.feed(&["put", "-", "big"], &bytes).ok();
    swarm.run(&["cp", "/big", "/copy"]).ok();
    swarm.run(&["get", "/copy", "."]).ok();
    assert!(fs::read(swarm.path("copy")).unwrap() == bytes);
    let part = swarm.run(&["cat", "/big", "--offset", "262000", "--length", "1MiB"]).bytes();
    assert!(part == bytes[262_000..][..1 << 20]);
    assert_eq!(swarm.run(&["cat", "/big", "--offset", "9999999"]).ok(), "");

    let stat = swarm.run(&["stat", "/big", "--json"]).json();
    assert_eq!((&stat["size"], &stat["sealed"]), (&json!(3_000_000), &json!(false)));
    let extents = stat["extents"].as_array().unwrap();
    assert!(extents.len() >= 12);
    assert!(extents.iter().all(|extent| extent["nodes"].as_array().unwrap().len() == 3));

    let mut cat = swarm.command(&["cat", "/big"]).spawn().unwrap();
    cat.stdout.take().unwrap().read_exact(&mut [0; 10]).unwrap();
    assert!(cat.wait().unwrap().success(), "a closed pipe is no error");
}

#[test]
fn appends_conditions_and_seals_say_what_happened() {
    let swarm = Swarm::up(5, &[]);
    let append = |text, id| swarm.feed(&["append", "/log", "--id", id, "--json"], text).json();
    assert_eq!(append("one\n", "a")["offset"], 0);
    let second = append("two\nthree", "b");
    assert_eq!((&second["offset"], &second["length"]), (&json!(4), &json!(9)));
    assert_eq!((&second["copies"], &second["deferred"]), (&json!(3), &json!(false)));
    assert_eq!(append("two\nthree", "b"), second);
    assert_eq!(swarm.run(&["tail", "/log", "-n", "2"]).ok(), "two\nthree");

    swarm.feed(&["put", "-", "/log", "--if-absent"], "x").fails(3, "already exists");
    swarm.feed(&["put", "-", "/log", "--if-version", "1"], "x").fails(3, "at version 2");
    swarm.run(&["seal", "/log"]).ok();
    swarm.feed(&["append", "/log"], "x").fails(1, "sealed");
    assert_eq!(swarm.run(&["cat", "/log"]).ok(), "one\ntwo\nthree");
    swarm.feed(&["put", "-", "/log", "--if-version", "3"], "").ok();
    assert_eq!(swarm.run(&["cat", "/log"]).ok(), "");
}

#[test]
fn folders_go_by_whole_components() {
    let swarm = Swarm::up(1, &[]);
    fs::create_dir_all(swarm.path("in/sub")).unwrap();
    for name in ["in/a", "in/sub/b"] {
        fs::write(swarm.path(name), name).unwrap();
    }
    swarm.run(&["put", "-r", "in", "/logs"]).ok();
    swarm.feed(&["put", "-", "/logs2"], "other").ok();
    assert_eq!(swarm.run(&["ls"]).ok(), "/logs/\n/logs2\n");
    assert_eq!(swarm.run(&["ls", "logs"]).ok(), "/logs/a\n/logs/sub/\n");
    assert_eq!(swarm.run(&["ls", "-r", "/logs", "--json"]).json()[1]["size"], 8);
    assert_eq!(swarm.run(&["ls", "/log", "--json"]).json(), json!([]));

    swarm.feed(&["put", "-", "/logs/../escape"], "x").ok();
    swarm.run(&["get", "-r", "/logs", "out"]).fails(1, "left out /logs/../escape");
    assert_eq!(fs::read_to_string(swarm.path("out/sub/b")).unwrap(), "in/sub/b");
    assert!(!swarm.path("escape").exists());

    swarm.run(&["rm", "/logs"]).fails(1, "is a folder");
    swarm.run(&["rm", "-r", "/logs"]).ok();
    assert_eq!(swarm.run(&["ls", "-r"]).ok(), "/logs2\n");
}

#[test]
fn a_command_that_fails_halfway_says_how_many_files_it_has_changed() {
    let swarm = Swarm::up(1, &[]);
    fs::create_dir(swarm.path("in")).unwrap();
    for name in ["in/a", "in/b", "in/c"] {
        fs::write(swarm.path(name), name).unwrap();
    }
    swarm.put("/in/a", "first");
    swarm.run(&["put", "-r", "in", "/in", "--if-absent"]).fails(3, "2 of 3 files were put");
    swarm.run(&["rm", "-r", "/in", "/missing"]).fails(1, "3 of the files were removed");
}

#[test]
fn a_copy_of_everything_makes_folders_of_markers_and_says_that_it_has_no_tables() {
    let swarm = Swarm::up(1, &[]);
    for path in ["/b/", "/b/empty/", "/b/full/", "/b/full/a"] {
        swarm.put(path, "");
    }
    swarm.run(&["get", "-r", "/b", "some"]).ok();
    assert!(swarm.path("some/empty").is_dir() && swarm.path("some/full/a").is_file());
    swarm.sql("CREATE MUTABLE DATAFRAME t (id BIGINT PRIMARY KEY, n BIGINT)").ok();
    swarm.run(&["get", "-r", "/", "all"]).fails(0, "tables are not copied");
}

#[test]
fn commands_that_are_otherwise_silent_print_json_when_asked() {
    let swarm = Swarm::up(1, &[]);
    let printed = |args: &[&str]| swarm.run(&[args, &["--json"]].concat()).json();
    let detach = |script: &str| swarm.run(&["sql", script, "--detach"]).ok().trim().to_owned();
    let brief = detach("SELECT 1 AS n; OUTPUT TO 'out'");
    assert_eq!(printed(&["jobs", "wait", &brief])["state"], "succeeded");
    let endless = detach("SELECT SUM(value % 7) FROM range(1000000000000)");
    assert_eq!(printed(&["jobs", "cancel", &endless])["state"], "cancelled");
    assert!(printed(&["sql", "SELECT 1", "--quiet"]).get("id").is_some());
    assert_eq!(printed(&["get", "/out", "out"]), json!({ "files": 1 }));
    swarm.run(&["keys", "create", "k"]).ok();
    assert_eq!(printed(&["keys", "revoke", "k"]), json!({ "revoked": "k" }));
    assert_eq!(printed(&["swarm", "stop", "n1"])[0]["name"], "n1");
    assert_eq!(printed(&["swarm", "down"])[0]["name"], "n1");
}

#[test]
fn a_follower_prints_appends_and_replacements_until_the_seal() {
    let swarm = Swarm::up(3, &[]);
    swarm.feed(&["append", "/log"], "old\nlast\n").ok();
    let mut tail = Background(swarm.command(&["tail", "-f", "-n", "1", "/log"]).spawn().unwrap());
    let mut lines = BufReader::new(tail.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "last");
    swarm.feed(&["append", "/log"], "new\n").ok();
    assert_eq!(lines.next().unwrap(), "new");
    swarm.feed(&["put", "-", "/log"], "again\n").ok();
    assert_eq!(lines.next().unwrap(), "again");
    swarm.run(&["seal", "/log"]).ok();
    assert_eq!(lines.next(), None);
}
