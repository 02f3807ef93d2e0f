use std::{fs, io::Write, net::TcpStream};

use crate::harness::{Swarm, dunlin, noise, run};

#[test]
fn each_mistake_is_named_and_the_node_lives_on() {
    let swarm = Swarm::up(1, &[]);
    swarm.feed(&["put", "-", "/kept.log"], "kept").ok();
    let (address, folder) = (swarm.text(0, "addr"), swarm.text(0, "dir"));
    let pid = swarm.field(0, "pid");

    fs::write(swarm.path("wrong"), "not the secret of this swarm").unwrap();
    swarm.run(&["ls", "--secret-file", "wrong"]).fails(1, "different swarm secret");
    let joiner = ["node", "--dir", "j", "--listen", "127.0.0.1:0", "--join", &address];
    swarm.run(&[&joiner[..], &["--secret-file", "wrong"]].concat()).fails(1, "different swarm");
    swarm.run(&joiner).fails(2, "secret is needed");
    for garbage in [noise("garbage", 1 << 20), vec![0xff; 64]] {
        TcpStream::connect(&address).unwrap().write_all(&garbage).ok();
    }

    swarm.run(&["node", "--dir", "p", "--init", "--listen", &address]).fails(1, "in use");
    swarm.run(&["node", "--dir", &folder]).fails(1, "another node holds this folder");
    swarm.run(&["node", "--dir", "empty"]).fails(2, "--init");
    assert!(!swarm.path("empty").exists());
    swarm.run(&["node", "--dir", "p", "--init", "--set", "speed=9"]).fails(2, "no setting `speed`");
    swarm.run(&["settings", "set", "gc_after=soon"]).fails(2, "a duration");

    for command in ["cat", "stat", "tail", "seal", "rm"] {
        swarm.run(&[command, "/missing"]).fails(1, "/missing: no such file");
    }
    swarm.run(&["put", "missing", "/a"]).fails(1, "cannot read missing");
    swarm.feed(&["put", "-", &"x".repeat(1100)], "x").fails(2, "the limit is 1100");
    swarm.feed(&["put", "-", "/.dunlin/x"], "x").fails(2, "belong to the system");
    swarm
        .run(&["sql", "SELECT 1;\nSELECT qeury FROM \"kept.log\""])
        .fails(1, "  2 | SELECT qeury FROM \"kept.log\"\n    |        ^");
    swarm.run(&["sql", "SELEC 1"]).fails(1, "  1 | SELEC 1\n    | ^");
    swarm.run(&["sql", "SELECT * FROM \"gone.log\""]).fails(1, "no such file: /gone.log");

    assert_eq!(swarm.field(0, "pid"), pid);
    assert_eq!(swarm.run(&["ls"]).ok(), "/kept.log\n");
    assert_eq!(swarm.run(&["cat", "/kept.log"]).ok(), "kept");
}

#[test]
fn a_swarm_that_cannot_be_reached_is_never_replaced_by_another() {
    let swarm = Swarm::up(1, &[]);
    swarm.run(&["swarm", "down"]).ok();
    swarm.run(&["sql", "SELECT 1", "--timeout", "200ms"]).fails(4, "no node answers");
    let nowhere = tempfile::tempdir().unwrap();
    run(dunlin(nowhere.path(), &["ls"]), b"").fails(4, "swarm up");
    run(dunlin(nowhere.path(), &["sql", "SELECT 1", "--swarm", "x"]), b"").fails(4, "no swarm in");
}
