use bytes::Bytes;
use futures::executor::block_on;

use super::*;
use crate::file::{
    Payload, ledger::ReceiptId, manifest::test_piece, operation::Content, pages::in_memory,
};

const HOUR: Duration = Duration::from_secs(3600);

/// A head, changed round by round as a batcher would.
struct Bench {
    head: Head,
    pages: Pages,
    owner: Owner,
    clocks: Clocks,
    calls: u64,
}

impl Bench {
    fn new() -> Self {
        let (pages, owner) = in_memory();
        let now = Timestamp(1_800_000_000_000);
        Self {
            head: Head::default(),
            pages,
            owner,
            clocks: Clocks { earliest: now, latest: now },
            calls: 0,
        }
    }

    fn pass(&mut self, time: Duration) {
        self.clocks = Clocks {
            earliest: self.clocks.earliest.plus(time),
            latest: self.clocks.latest.plus(time),
        };
    }

    fn call(&mut self, change: Change) -> Operation {
        self.calls += 1;
        Operation {
            id: ReceiptId::of_name(&self.calls.to_string()),
            seen: self.head.revision,
            change,
        }
    }

    fn round(&mut self, operations: &[Operation]) -> Vec<Outcome> {
        let Self { head, pages, owner, clocks, .. } = self;
        let setting = Setting {
            pages,
            owner,
            now: clocks.earliest,
            clocks: *clocks,
            id_retention: 24 * HOUR,
        };
        head.revision = head.revision.next();
        let apply = |operation: &Operation| {
            let content = Manifest::of(test_piece(operation.id.0, 100_000, 100_000));
            block_on(head.apply(operation, (content, 3), &setting)).unwrap()
        };
        let outcomes = operations.iter().map(apply).collect();
        block_on(head.shrink(&setting)).unwrap();
        outcomes
    }

    fn send(&mut self, operation: &Operation) -> Outcome {
        self.round(std::slice::from_ref(operation))[0]
    }

    fn make(&mut self, change: Change) -> Outcome {
        let operation = self.call(change);
        self.send(&operation)
    }
}

fn payload() -> Payload {
    Payload(Content::Carried(Bytes::new()))
}

fn put(condition: Condition) -> Change {
    Change::Put { payload: payload(), condition }
}

fn append(name: Option<&str>) -> Change {
    Change::Append { payload: payload(), name: name.map(ReceiptId::of_name) }
}

#[test]
fn a_stalled_put_is_not_applied_again_after_many_overwrites() {
    let mut bench = Bench::new();
    let stalled = bench.call(put(Condition::Always));
    let first = bench.send(&stalled);
    (0..500).for_each(|_| assert!(bench.make(put(Condition::Always)).is_ok()));
    assert_eq!(bench.send(&stalled), first);
    assert_eq!(bench.head.version, Version(501));
}

#[test]
fn a_send_older_than_the_receipts_is_never_applied() {
    let mut bench = Bench::new();
    let stalled = bench.call(append(None));
    bench.send(&stalled).unwrap();
    bench.pass(HOUR);
    (0..50).for_each(|_| assert!(bench.make(append(None)).is_ok()));
    assert_eq!(bench.send(&stalled), Err(Refused::TooOld));
    assert_eq!(bench.head.version, Version(51));
}

#[test]
fn a_refused_operation_stays_refused_when_its_condition_comes_true() {
    let mut bench = Bench::new();
    bench.make(put(Condition::Always)).unwrap();
    let loser = bench.call(put(Condition::IfAbsent));
    assert_eq!(bench.send(&loser), Err(Refused::Exists));
    bench.make(Change::Remove).unwrap();
    assert_eq!(bench.send(&loser), Err(Refused::Exists));
    assert_eq!(bench.head.summary(), None);
}

#[test]
fn a_version_is_never_met_again_after_a_removal() {
    let mut bench = Bench::new();
    let old = bench.make(put(Condition::Always)).unwrap();
    bench.make(Change::Remove).unwrap();
    let new = bench.make(put(Condition::IfAbsent)).unwrap();
    assert!(new.generation > old.generation);
    let refused = Refused::WrongVersion { wanted: old.version, found: Some(new.version) };
    assert_eq!(bench.make(put(Condition::IfVersion(old.version))), Err(refused));
}

#[test]
fn a_named_append_lands_once_until_its_retention_or_its_file_ends() {
    let mut bench = Bench::new();
    let first = bench.make(append(Some("a")));
    (0..100).for_each(|n| assert!(bench.make(append(Some(&format!("other {n}")))).is_ok()));
    bench.pass(23 * HOUR);
    assert_eq!(bench.make(append(Some("a"))), first);

    bench.pass(2 * HOUR);
    let second = bench.make(append(Some("a")));
    assert_eq!(second.unwrap().offset, 101 * 100_000);
    bench.make(Change::Seal).unwrap();
    assert_eq!(bench.make(append(Some("a"))), second);
    assert_eq!(bench.make(append(Some("b"))), Err(Refused::Sealed));

    bench.make(Change::Remove).unwrap();
    assert_eq!(bench.make(append(Some("a"))).unwrap().generation, Generation(2));
}

#[test]
fn one_clock_that_is_a_year_ahead_expires_nothing() {
    let mut bench = Bench::new();
    let first = bench.make(append(Some("a")));
    bench.clocks.latest = bench.clocks.latest.plus(365 * 24 * HOUR);
    (0..50).for_each(|n| assert!(bench.make(append(Some(&n.to_string()))).is_ok()));
    assert_eq!(bench.make(append(Some("a"))), first);
}

#[test]
fn a_hot_head_stays_under_four_kibibytes_and_keeps_every_receipt() {
    let mut bench = Bench::new();
    let mut sent = Vec::new();
    for round in 0..1000 {
        let batch: Vec<_> =
            (0..round % 17).map(|n| bench.call(append(Some(&format!("{round} {n}"))))).collect();
        sent.extend(bench.round(&batch).into_iter().zip(batch));
        assert!(bench.head.to_value().body.len() < 4096);
    }
    for (outcome, operation) in sent.iter().step_by(97) {
        assert_eq!(bench.send(operation), *outcome);
    }
}
