//! Streams: each push lands once, and each watcher's events add up to what a run with no fault gives.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::{Guarantee, Limits, Replica, Violation};
use crate::history::{History, Streaming};

/// The rows of the queries `sums` and `totals`, worked out from the pushes alone.
fn results(history: &History) -> [BTreeSet<String>; 2] {
    let (mut live, mut windows, mut totals) =
        (BTreeMap::new(), BTreeMap::<_, Vec<i64>>::new(), BTreeMap::<_, Vec<i64>>::new());
    for entry in &history.streams {
        if let Streaming::Push { events, error: None, .. } = entry {
            live.extend(events.iter().copied());
        }
    }
    for (n, (k, v)) in live.into_iter().filter_map(|(n, row)| Some((n, row?))) {
        windows.entry((k, n - n.rem_euclid(Streaming::WINDOW))).or_default().push(v);
    }
    let sum = |values: &[i64]| values.iter().fold(0, |sum: i64, it| sum.wrapping_add(*it));
    let sums = windows.into_iter().map(|((k, start), values)| {
        totals.entry(k).or_default().push(sum(&values));
        json!({ "k": k, "window_start": start, "events": values.len(), "s": sum(&values), "top": values.iter().max() })
    });
    let sums = sums.map(|it| text(&it)).collect();
    [sums, totals.iter().map(|(k, sums)| text(&json!({ "k": k, "s": sum(sums) }))).collect()]
}

/// Whatever the order of its columns.
fn text(row: &Value) -> String {
    format!("{:?}", row.as_object().map(BTreeMap::from_iter))
}

pub fn check(history: &History) -> Vec<Violation> {
    let (limits, mut replicas, mut flaws, mut pushed) =
        (Limits::of(history), BTreeMap::<&str, Replica>::new(), Vec::new(), 0);
    let mut refusals = Vec::new();
    for entry in &history.streams {
        match entry {
            Streaming::Push { events, error: None, .. } => pushed += events.len() as u64,
            Streaming::Push { began, ended, error: Some(error), .. }
                if limits.held(*began, *ended) =>
            {
                refusals.push(Violation::new(
                    Guarantee::G5,
                    format!("a push has failed, from {began} to {ended}: {error}"),
                ))
            }
            Streaming::Silence { began, ended, was_noticed: false }
                if limits.held(*began, *ended) =>
            {
                flaws.push(format!(
                    "a source was silent from {began} to {ended}, and no tentative row came"
                ))
            }
            Streaming::Shown { watcher, event } => flaws.extend(
                replicas
                    .entry(watcher)
                    .or_default()
                    .apply(event)
                    .err()
                    .map(|it| format!("to the watcher of {watcher}, {it}")),
            ),
            Streaming::End { position } => {
                flaws.extend((*position != pushed).then(|| {
                    format!("{pushed} events were pushed, and the stream has {position}")
                }));
                let [sums, totals] = results(history);
                for (watcher, right) in Streaming::WATCHERS.into_iter().zip([&sums, &sums, &totals])
                {
                    let replica = replicas.entry(watcher).or_default();
                    let found: Vec<_> =
                        replica.rows().into_iter().map(|it| text(&it.into())).collect();
                    let wrong = BTreeSet::from_iter(found.clone())
                        .symmetric_difference(right)
                        .next()
                        .cloned();
                    let wrong = wrong
                        .or((found.len() != right.len()).then(|| "a row is there twice".into()));
                    let wrong =
                        wrong.or(replica.is_tentative().then(|| "a row is still tentative".into()));
                    flaws.extend(wrong.map(|it| {
                        format!("the watcher of {watcher} has not ended with the right rows: {it}")
                    }));
                }
            }
            _ => {}
        }
    }
    flaws.into_iter().map(|it| Violation::new(Guarantee::Streams, it)).chain(refusals).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::history::Time;

    /// One event has been pushed, and every watcher shown `shown`: kinds, each with its sum.
    fn verdict(position: u64, shown: &[(&str, i64, bool)]) -> Option<String> {
        let mut streams = vec![Streaming::Push {
            began: Time(0),
            ended: Time(1),
            events: vec![(7, Some((1, 5)))],
            error: None,
        }];
        for (watcher, (number, (kind, s, is_tentative))) in
            Streaming::WATCHERS.iter().flat_map(|it| (1..).zip(shown).map(move |each| (it, each)))
        {
            let mut event = json!({ "_kind": kind, "_id": "x", "_position": number, "_tentative": is_tentative, "k": 1, "s": s });
            if *watcher != "totals" {
                (event["window_start"], event["events"], event["top"]) =
                    (0.into(), 1.into(), 5.into());
            }
            streams.push(Streaming::Shown { watcher: watcher.to_string(), event });
        }
        streams.push(Streaming::End { position });
        check(&History { streams, ..History::default() }).first().map(|it| it.detail.clone())
    }

    #[test]
    fn events_must_come_once_and_add_up_to_the_stable_result() {
        assert_eq!(verdict(1, &[("insert", 4, true), ("replace", 5, false)]), None);
        for (position, shown, flaw) in [
            (2, &[("insert", 5, false)][..], "the stream has 2"),
            (1, &[("insert", 10, false)], "right rows"),
            (1, &[("insert", 5, true)], "still tentative"),
            (1, &[("insert", 5, false), ("insert", 5, false)], "where its id had"),
            (1, &[("replace", 5, false)], "where its id had None"),
        ] {
            assert!(verdict(position, shown).is_some_and(|it| it.contains(flaw)), "{flaw}");
        }
    }
}
