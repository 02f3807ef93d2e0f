use bytes::Bytes;
use futures::executor::block_on;

use dunlin_gossip::seam::Timestamp;

use super::*;
use crate::file::{
    Payload,
    manifest::{Manifest, test_piece},
    operation::Content,
    pages::in_memory,
};
use crate::{Copies, Fingerprint, Generation, Version, file::label::Label};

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
        let settings = &mut Settings::default();
        settings.id_retention = 24 * HOUR;
        let setting = Setting { pages, owner, clocks: *clocks, settings };
        head.revision = head.revision.next();
        let apply = |operation: &Operation| {
            let manifest = Manifest::of(test_piece(operation.id.0, 100_000, 100_000));
            let content = Stored { manifest, stamp: operation.seen, ..Stored::default() };
            block_on(head.apply(operation, content, &setting)).unwrap()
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
    Payload::new(Content::Carried(Bytes::new(), Copies::default()), Attributes::default())
}

fn put(condition: Condition) -> Change {
    Change::Put { payload: payload(), condition }
}

fn append(name: Option<&str>) -> Change {
    Change::Append {
        payload: payload(),
        condition: Condition::Always,
        name: name.map(|name| Name::new(name, 0)),
        parcel: None,
    }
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
    bench.make(Change::Remove(Condition::Always)).unwrap();
    assert_eq!(bench.send(&loser), Err(Refused::Exists));
    assert_eq!(bench.head.summary(), None);
}

#[test]
fn a_version_is_never_met_again_after_a_removal() {
    let mut bench = Bench::new();
    let old = bench.make(put(Condition::Always)).unwrap();
    bench.make(Change::Remove(Condition::Always)).unwrap();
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

    bench.make(Change::Remove(Condition::Always)).unwrap();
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
        assert!(bench.head.to_value(0).body.len() < 4096);
    }
    for (outcome, operation) in sent.iter().step_by(97) {
        assert_eq!(bench.send(operation), *outcome);
    }
}

#[test]
fn extents_below_the_fence_are_linked_only_by_a_write_that_is_open() {
    let tidy = |fence| Change::Upkeep(Upkeep::Tidy { revision: fence, fence });
    let hold = || {
        Change::Upkeep(Upkeep::Hold {
            write: WriteId::default(),
            stamp: Revision(0),
            span: Settings::default().lease(),
        })
    };
    for (is_open, silence, lands) in
        [(false, Duration::ZERO, false), (true, HOUR / 2, true), (true, 2 * HOUR, false)]
    {
        let mut bench = Bench::new();
        let slow = bench.call(put(Condition::Always));
        if is_open {
            bench.make(hold()).unwrap();
        }
        bench.pass(silence);
        bench.make(tidy(Revision(1))).unwrap();
        assert_eq!(bench.make(hold()).is_ok(), lands);
        assert_eq!(bench.send(&slow).err(), (!lands).then_some(Refused::Fenced));
    }
}

#[test]
fn a_series_lands_each_number_once_and_counts_as_one_id() {
    let mut bench = Bench::new();
    for number in (1..100).flat_map(|number| [number, number, number / 2]) {
        let name = Some(Name::new("shipper", number));
        bench
            .make(Change::Append {
                payload: payload(),
                condition: Condition::Always,
                name,
                parcel: None,
            })
            .unwrap();
    }
    assert_eq!((bench.head.version, bench.head.file.unwrap().names.count()), (Version(99), 1));
}

#[test]
fn an_open_write_is_concluded_once_and_outlasts_a_failed_condition() {
    let (mut bench, write) = (Bench::new(), WriteId(7));
    let conclude = |condition| Change::Put {
        payload: Payload { concludes: Some(write), ..payload() },
        condition,
    };
    assert_eq!(bench.make(conclude(Condition::Always)), Err(Refused::Closed));
    bench.make(Change::Upkeep(Upkeep::Hold { write, stamp: Revision(0), span: HOUR })).unwrap();
    bench.make(put(Condition::Always)).unwrap();
    assert_eq!(bench.make(conclude(Condition::IfAbsent)), Err(Refused::Exists));
    bench.make(conclude(Condition::Always)).unwrap();
    assert_eq!(bench.make(conclude(Condition::Always)), Err(Refused::Closed));
}

#[test]
fn a_late_hold_does_not_reopen_a_write_that_was_concluded_or_given_up() {
    let write = WriteId(7);
    let hold = |span| Change::Upkeep(Upkeep::Hold { write, stamp: Revision(0), span });
    let conclude = || Change::Put {
        payload: Payload { concludes: Some(write), ..payload() },
        condition: Condition::Always,
    };
    for closing in [conclude(), hold(Duration::ZERO)] {
        let mut bench = Bench::new();
        bench.make(hold(HOUR)).unwrap();
        let late = bench.call(hold(HOUR));
        bench.make(closing).unwrap();
        (0..50).for_each(|_| assert!(bench.make(append(None)).is_ok()));
        bench.send(&late).unwrap();
        assert_eq!(bench.make(conclude()), Err(Refused::Closed));
    }
}

#[test]
fn a_large_label_is_paged_and_outlasts_the_fingerprint() {
    let (mut bench, label) = (Bench::new(), Bytes::from(vec![7; 5000]));
    let fingerprint = Some(Fingerprint { digest: [1; 16], parts: 0 });
    let payload = payload().labelled("small".into(), fingerprint).unwrap();
    bench.make(Change::Put { payload, condition: Condition::Always }).unwrap();
    let created = bench.head.summary().unwrap();
    bench.pass(HOUR);
    bench
        .make(Change::Relabel(
            Label::new(label.clone()).unwrap(),
            Condition::Always,
            Touch::KeepTime,
        ))
        .unwrap();
    let relabelled = bench.head.summary().unwrap();
    assert_eq!((relabelled.fingerprint, relabelled.modified), (fingerprint, created.modified));
    assert!(bench.head.to_value(0).body.len() < 1000);

    bench.make(append(None)).unwrap();
    let (file, uses) = (bench.head.file.as_ref().unwrap(), block_on(bench.head.uses(&bench.pages)));
    assert_eq!((file.fingerprint, block_on(file.label.bytes(&bench.pages))), (None, Ok(label)));
    assert!(uses.unwrap().iter().any(|(extent, _)| Some(*extent) == file.label.page()));
}

#[test]
fn a_label_can_be_swapped_beside_appends_but_not_beside_another_label() {
    let mut bench = Bench::new();
    let relabel = |version| {
        Change::Relabel(Label::default(), Condition::IfLabelled(version), Touch::KeepTime)
    };
    let created = bench.make(put(Condition::Always)).unwrap().version;
    bench.make(append(None)).unwrap();
    let swapped = bench.make(relabel(created)).unwrap().version;
    assert!(bench.make(relabel(created)).is_err());

    let (payload, condition) = (payload().labelled("new".into(), None).unwrap(), Condition::Always);
    let appended = bench.make(Change::Append { payload, condition, name: None, parcel: None });
    let trim = |version| Change::Trim { before: 1, condition: Condition::IfLabelled(version) };
    assert!(bench.make(relabel(swapped)).is_err() && bench.make(trim(swapped)).is_err());
    bench.make(trim(appended.unwrap().version)).unwrap();
    let file = bench.head.file.as_ref().unwrap();
    assert_eq!((file.start, block_on(file.label.bytes(&bench.pages))), (1, Ok("new".into())));
}
