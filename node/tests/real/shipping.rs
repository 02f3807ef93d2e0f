use std::{fs, io::Write};

use crate::harness::{Background, Swarm, eventually};

fn write(swarm: &Swarm, text: &str) {
    let file = fs::File::options().create(true).append(true).open(swarm.path("app.log"));
    file.unwrap().write_all(text.as_bytes()).unwrap();
}

fn ship(swarm: &Swarm) -> Background {
    let follow = ["append", "/log", "app.log", "--follow", "--timeout", "1s"];
    Background(swarm.command(&follow).spawn().unwrap())
}

fn arrives(swarm: &Swarm, expected: &str) {
    eventually("it is shipped", || swarm.run(&["cat", "/log"]).stdout.len() >= expected.len());
    assert_eq!(swarm.run(&["cat", "/log"]).ok(), expected);
}

/// S13.
#[test]
fn a_file_that_is_truncated_in_place_and_begins_as_before_is_shipped_again() {
    let (swarm, header) = (Swarm::up(1, &[]), "H".repeat(2047));
    write(&swarm, &format!("{header}\na\nb\n"));
    let _shipper = ship(&swarm);
    arrives(&swarm, &format!("{header}\na\nb\n"));
    fs::write(swarm.path("app.log"), format!("{header}\nc\nhalf")).unwrap();
    arrives(&swarm, &format!("{header}\na\nb\n{header}\nc\n"));
}

#[test]
fn lines_arrive_once_each_across_rotation_sigkill_and_a_swarm_that_is_away() {
    let swarm = Swarm::up(3, &[]);
    write(&swarm, "first\n");
    let (mut shipper, mut expected) = (ship(&swarm), String::from("first\n"));
    arrives(&swarm, &expected);
    for round in 0..24 {
        for number in 0..10 {
            let line = format!("round {round}, line {number}\n");
            [&line[..4], &line[4..]].into_iter().for_each(|half| write(&swarm, half));
            expected += &line;
            std::thread::sleep(std::time::Duration::from_millis(round));
        }
        if round % 3 == 0 {
            drop(shipper);
            shipper = ship(&swarm);
        }
        if round % 4 == 3 {
            fs::rename(swarm.path("app.log"), swarm.path(&format!("app.log-{round}"))).unwrap();
        }
        match round {
            10 => swarm.kill(0..3),
            18 => swarm.restart(),
            _ => {}
        }
    }
    write(&swarm, "last\n");
    arrives(&swarm, &(expected + "last\n"));
}
