//! For each checker, a history that it must accept, and the nearest that it must reject.

use super::{Guarantee::*, *};
use crate::history::{Condition, Content, Ending, Fate, Fault, Job, Receipt, Sighting, Time};

const SECOND: u64 = 1_000_000;

fn call(request: Request, answer: Answer) -> Call {
    Call::new(Time(0), Time(0), "/a", request, answer)
}

/// Calls that were made one after another, a second each, while all three nodes were down.
fn history(calls: &[Call]) -> History {
    let mut history = History { faults: vec![fault(0, 1000, &[0, 1, 2])], ..History::default() };
    history.heading.nodes = 3;
    for (number, call) in (0..).zip(calls) {
        let began = Time(number * SECOND);
        history.calls.push(Call { began, ended: Time(began.0 + SECOND - 1), ..call.clone() });
    }
    history
}

fn fault(from: u64, to: u64, nodes: &[usize]) -> Fault {
    let (began, ended, nodes) = (Time(from * SECOND), Time(to * SECOND), nodes.to_vec());
    Fault { began, ended, kind: "kill".into(), detail: "kill".into(), nodes, ..Fault::default() }
}

fn broken(history: &History) -> Vec<Guarantee> {
    check(history).into_iter().map(|violation| violation.guarantee).collect()
}

fn verdict(calls: &[Call]) -> Vec<Guarantee> {
    broken(&history(calls))
}

fn bytes(text: &str) -> Content {
    Content::of(text.as_bytes())
}

fn written(version: u64, offset: u64) -> Answer {
    Answer::Written(Receipt { generation: 1, version, offset, length: 1 })
}

fn append(text: &str, answer: Answer) -> Call {
    call(Request::Append(bytes(text), None), answer)
}

fn put(condition: Condition, answer: Answer) -> Call {
    call(Request::Put(bytes("a"), condition), answer)
}

fn sighting(version: u64, text: &str) -> Sighting {
    let (size, content) = (text.len() as u64, Some(bytes(text)));
    Sighting { generation: 1, version, size, sealed: false, content }
}

fn read(version: u64, text: &str) -> Call {
    call(Request::Read, Answer::Found(sighting(version, text)))
}

#[test]
fn a_write_on_too_few_disks_is_rejected() {
    let on = |holders: &[usize]| {
        let disks = Some(Disks { holders: holders.to_vec(), promised: 3 });
        verdict(&[Call { disks, ..append("a", written(1, 0)) }])
    };
    assert_eq!((on(&[0, 1, 4]), on(&[0, 4])), (vec![], vec![G1]));
}

#[test]
fn two_winners_of_a_race_and_a_lost_put_are_rejected() {
    let (won, lost) = (put(Condition::IfAbsent, written(1, 0)), Answer::ConditionFailed);
    assert_eq!(verdict(&[won.clone(), put(Condition::IfAbsent, lost.clone())]), []);
    assert_eq!(verdict(&[won.clone(), won.clone()]), [G2]);
    assert_eq!(verdict(&[won.clone(), put(Condition::IfVersion(1), lost)]), [G2]);
    assert_eq!(verdict(&[won, call(Request::Read, Answer::NotFound)]), [G2]);
}

#[test]
fn a_listing_must_show_what_was_acknowledged_and_nothing_that_nobody_wrote() {
    let listing = |paths: &[&str]| {
        let files = paths.iter().map(|path| (path.to_string(), sighting(1, "a"))).collect();
        let list = Call { path: "/".into(), ..call(Request::List, Answer::Listed(files)) };
        verdict(&[put(Condition::Always, written(1, 0)), list])
    };
    assert_eq!(
        [listing(&["/a"]), listing(&[]), listing(&["/a", "/b"])],
        [vec![], vec![G2], vec![G2]]
    );
}

#[test]
fn an_unknown_append_may_land_late_or_never_but_not_twice() {
    let after = |last: &[Call]| {
        verdict(&[&[append("a", written(1, 0)), append("b", Answer::Unknown)], last].concat())
    };
    assert_eq!(after(&[read(1, "a")]), []);
    assert_eq!(after(&[read(1, "a"), read(2, "ab")]), []);
    assert_eq!(after(&[append("c", written(4, 3))]), [G3]);
}

#[test]
fn a_write_that_was_refused_must_not_land() {
    let [first, refused] = [append("a", written(1, 0)), append("b", Answer::Refused)];
    assert_eq!(verdict(&[first, refused, read(2, "ab")]), [G2]);
}

#[test]
fn versions_may_leap_only_while_there_is_no_file() {
    let unknown = append("a", Answer::Unknown);
    assert_eq!(verdict(&[unknown, read(7, "a"), append("b", written(8, 1))]), []);
    assert_eq!(verdict(&[append("a", written(7, 0)), append("b", written(9, 1))]), [G3]);
}

#[test]
fn wrong_bytes_under_a_right_head_are_rejected() {
    let reading = |last| verdict(&[append("a", written(1, 0)), append("b", written(2, 1)), last]);
    assert_eq!(reading(read(2, "ab")), []);
    assert_eq!(reading(read(2, "ba")), [G4]);
    assert_eq!(reading(call(Request::Read, Answer::Garbled)), [G4]);
}

#[test]
fn a_stale_read_in_a_long_history_is_shown_by_two_calls() {
    let mut calls: Vec<_> = (0..200).map(|n| append("a", written(n + 1, n))).collect();
    calls.insert(120, read(119, &"a".repeat(119)));
    let shown = check(&history(&calls)).remove(0).detail;
    let lines: Vec<_> = shown.lines().skip(1).collect();
    assert!(lines.len() == 2 && lines[0].contains("version 120,"), "{shown}");
    assert!(lines[1].contains("read /a → generation 1, version 119,"), "{shown}");
}

#[test]
fn a_swarm_that_refuses_within_its_limits_is_rejected() {
    let refused = Call { error: Some("no".into()), ..append("a", Answer::Refused) };
    let with = |faults| broken(&History { faults, ..history(&vec![refused.clone(); 2]) });
    assert_eq!(with(vec![fault(0, 9, &[1])]), [G5, G5]);
    assert_eq!(with(vec![fault(0, 9, &[1]), fault(1, 9, &[2])]), [G5]);
    assert_eq!(with(vec![fault(0, 9, &[1, 2])]), []);
}

#[test]
fn a_swarm_that_only_waits_a_fault_out_is_rejected() {
    let lasting = |seconds, dawdled| {
        let slow = Call { dawdled, ended: Time(seconds * SECOND), ..append("a", written(1, 0)) };
        broken(&History { calls: vec![slow], faults: vec![fault(0, 6, &[1])], ..history(&[]) })
    };
    assert_eq!(
        [lasting(4, false), lasting(6, true), lasting(6, false)],
        [vec![], vec![], vec![G5]]
    );
}

#[test]
fn a_swarm_that_falls_back_at_once_within_its_limits_is_rejected() {
    let after = |seconds| {
        let stale =
            Call { ended: Time(seconds * SECOND), ..call(Request::Read, Answer::Stale(bytes(""))) };
        broken(&History { calls: vec![stale], faults: Vec::new(), ..history(&[]) })
    };
    assert_eq!((after(2), after(1)), (vec![], vec![G5]));
}

#[test]
fn a_stale_read_must_be_a_front_and_a_deferred_append_must_land() {
    let with = |stale, fate| {
        let deferred = Call { fate: Some(fate), ..append("b", Answer::Deferred { copies: 1 }) };
        let stale = call(Request::Read, Answer::Stale(bytes(stale)));
        verdict(&[append("a", written(1, 0)), deferred, stale])
    };
    assert_eq!([with("a", Fate::LandedAt(1)), with("ab", Fate::LandedAt(1))], [[]; 2]);
    assert_eq!([with("b", Fate::LandedAt(1)), with("a", Fate::Absent)], [[G6]; 2]);
}

#[test]
fn a_file_that_returns_and_space_that_does_not_are_rejected() {
    let removed = [put(Condition::Always, written(1, 0)), call(Request::Remove, Answer::Done)];
    assert_eq!(verdict(&[&removed[..], &[read(1, "a")]].concat()), [G7]);
    let at = |rest| broken(&History { rest: Some(rest), ..history(&removed) });
    assert_eq!(at(Rest::default()), []);
    assert_eq!(at(Rest { garbage: 1, ..Rest::default() }), [G7]);
    assert_eq!(at(Rest { lost: 1, unrepaired: 1, deferred: 1, ..Rest::default() }), [G5, G6, G7]);
}

#[test]
fn a_job_that_is_lost_or_wrong_or_publishes_twice_is_rejected() {
    let right = Job {
        was_accepted: true,
        ending: Ending::Succeeded,
        writes: vec![1, 1],
        answers: vec![bytes("42"); 2],
        expected: Some(bytes("42")),
        ..Job::default()
    };
    let of = |job| broken(&History { jobs: vec![job], ..history(&[]) });
    assert_eq!(of(right.clone()), []);
    for wrong in [
        Job { writes: vec![1, 2], ..right.clone() },
        Job { writes: vec![1, 0], ..right.clone() },
        Job { answers: vec![bytes("42"), bytes("41")], ..right.clone() },
        Job { writes: vec![0, 0], ending: Ending::Forgotten, ..right.clone() },
        Job { writes: vec![1, 0], ending: Ending::Expired, ..right.clone() },
        Job { cancelled: Some(true), ..right.clone() },
        Job { ending: Ending::Never, ..right.clone() },
    ] {
        assert_eq!(of(wrong), [G8]);
    }
}

#[test]
fn a_history_names_its_format_and_another_format_is_refused() {
    let mut text = Vec::new();
    history(&[]).write(&mut text).unwrap();
    assert!(String::from_utf8(text).unwrap().lines().next().unwrap().contains(r#""format":1"#));
    let error = History::read(r#"{"heading":{"format":2}}"#.as_bytes()).unwrap_err();
    assert!(format!("{error:#}").contains("format 2"), "{error:#}");
}

#[test]
fn a_history_reads_back_and_a_broken_line_is_named() {
    let mut saved = history(&[append("a", written(1, 0)), read(1, "a")]);
    (saved.mishaps, saved.rest) = (vec!["n2 panicked".into()], Some(Rest::default()));
    let mut text = Vec::new();
    saved.write(&mut text).unwrap();
    assert_eq!(History::read(&text[..]).unwrap(), saved);
    assert_eq!(broken(&saved), [Progress]);
    assert_eq!(History::read(&text[..text.len() - 5]).unwrap_err().to_string(), "line 6");
}
