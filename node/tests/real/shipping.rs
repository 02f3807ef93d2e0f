use std::{fs, io::Write};

use rustix::process::Signal;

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

#[test]
fn a_shipper_of_a_pipe_that_is_stopped_with_lines_unsent_saves_them_and_fails() {
    let swarm = Swarm::up(1, &[]);
    swarm.kill([0]);
    let mut command = swarm.command(&["append", "/log", "--follow", "--timeout", "200ms"]);
    command.env("TMPDIR", swarm.path("")).stderr(fs::File::create(swarm.path("said")).unwrap());
    let mut shipper = Background(command.spawn().unwrap());
    let said = || fs::read_to_string(swarm.path("said")).unwrap();
    shipper.0.stdin.as_mut().unwrap().write_all(b"a\nb\n").unwrap();
    eventually("it has tried", || said().contains("lines are kept"));
    shipper.signal(Signal::INT);
    eventually("it has ended", || shipper.0.try_wait().unwrap().is_some());
    let (code, said) = (shipper.0.wait().unwrap().code(), said());
    assert_eq!(code, Some(1), "{said}");
    let saved = said.lines().find_map(|line| line.strip_prefix("the unsent lines are in "));
    assert_eq!(fs::read_to_string(saved.unwrap()).unwrap(), "a\nb\n");
}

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

#[test]
fn a_shipper_says_when_it_begins_anew_and_when_it_has_lost_its_place() {
    let swarm = Swarm::up(1, &[]);
    let ship_until = |shipped| {
        let mut command = swarm.command(&["append", "/log", "app.log", "--follow"]);
        command.stderr(fs::File::create(swarm.path("said")).unwrap());
        let _shipper = Background(command.spawn().unwrap());
        arrives(&swarm, shipped);
        fs::read_to_string(swarm.path("said")).unwrap()
    };
    write(&swarm, "one\n");
    assert!(ship_until("one\n").contains("from its start, with a new journal"));
    write(&swarm, "two\n");
    fs::rename(swarm.path("app.log"), swarm.path("app.log.1.gz")).unwrap();
    write(&swarm, "three\n");
    let said = ship_until("one\nthree\n");
    assert!(
        said.contains("up to byte 4 has been truncated, compressed")
            && !said.contains("new journal"),
        "{said}"
    );
}
