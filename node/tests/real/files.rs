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
