//! How far each source has got, and which are awaited.
//!
//! A push from a declared source begins a **round**, which ends when each of the others has reached
//! its time, or has pushed and said that it has no more. Queries hold back what is pushed during a
//! round until that ends, or until `max_delay` has passed. No clock has a part in this.

use std::collections::{BTreeMap, BTreeSet};

use dunlin_gossip::seam::Timestamp;
use dunlin_query::stream::Stream;
use serde::{Deserialize, Serialize};

/// Of a stream that declares none. Beyond it, the one that was heard longest ago is forgotten.
const MAX_UNDECLARED: usize = 100;

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Progress {
    last: Option<i64>,
    /// The latest time that two events in a row have reached, so that one wrong date does not count.
    pub agreed: Option<i64>,
    pub heard: Timestamp,
}

impl Progress {
    fn note(&mut self, time: i64) {
        self.agreed = self.agreed.max(self.last.replace(time).min(Some(time)));
    }

    pub fn reached(&self) -> Option<i64> {
        self.agreed.max(self.last)
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Sources {
    pub named: BTreeMap<String, Progress>,
    pub all: Progress,
    pub awaited: BTreeSet<String>,
    /// The time that they are to reach.
    target: i64,
}

impl Sources {
    /// `times` are those of the events that a push has inserted.
    pub fn note(
        &mut self,
        stream: &Stream,
        source: Option<&str>,
        times: &[i64],
        has_more: bool,
        now: Timestamp,
    ) {
        times.iter().for_each(|time| self.all.note(*time));
        let Some(source) = source else { return };
        let own = self.named.entry(source.into()).or_default();
        times.iter().for_each(|time| own.note(*time));
        own.heard = if times.is_empty() { own.heard } else { now };
        if stream.sources.is_empty() && self.named.len() > MAX_UNDECLARED {
            let oldest =
                self.named.iter().min_by_key(|(_, it)| it.heard).map(|(name, _)| name.clone());
            oldest.map(|name| self.named.remove(&name));
        }
        let is_behind =
            |name: &str, target| self.named.get(name).and_then(Progress::reached) < Some(target);
        let latest = times.iter().max().map(|time| time.saturating_sub(stream.window));
        match latest {
            _ if self.awaited.contains(source) => {
                if !has_more || !is_behind(source, self.target) {
                    self.awaited.remove(source);
                }
            }
            Some(target) if self.awaited.is_empty() => {
                let others =
                    stream.sources.iter().filter(|it| *it != source && is_behind(it, target));
                (self.awaited, self.target) = (others.cloned().collect(), target);
            }
            _ => self.target = self.target.max(latest.unwrap_or(i64::MIN)),
        }
    }

    /// The time that retention is counted back from. No source's backlog expires while it is cut off.
    pub fn slowest(&self, stream: &Stream) -> Option<i64> {
        let declared = stream.sources.iter().map(|name| self.named.get(name)?.agreed);
        declared.min().unwrap_or(self.all.agreed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stream(sources: &str, window: i64) -> Stream {
        let sources = sources.chars().map(String::from).collect();
        Stream {
            key: Vec::new(),
            time: 0,
            sources,
            window,
            retention: None,
            history: None,
            inflow: None,
            allows_edge: false,
            min_sample: 1.0,
        }
    }

    /// Each push is a source, its times, and `+` if it has more. Returns who is awaited after each.
    fn story(stream: &Stream, pushes: &str) -> (String, Option<i64>) {
        let mut sources = Sources::default();
        let awaited = pushes.split(", ").map(|push| {
            let times: Vec<_> = push.split(' ').filter_map(|it| it.parse().ok()).collect();
            sources.note(stream, Some(&push[..1]), &times, push.ends_with('+'), Timestamp(0));
            sources.awaited.iter().cloned().collect::<String>()
        });
        (Vec::from_iter(awaited).join(","), sources.slowest(stream))
    }

    #[test]
    fn a_round_ends_when_each_source_has_answered() {
        assert_eq!(story(&stream("abc", 0), "a 1, b 2, a 3, c, b 4").0, "bc,c,c,,ac");
    }

    #[test]
    fn a_source_with_a_backlog_is_awaited_until_it_has_caught_up() {
        assert_eq!(story(&stream("ab", 0), "a 50, a 90, b 10 +, b 60 +, b 95 +").0, "b,b,b,b,");
    }

    #[test]
    fn a_source_that_is_ahead_or_within_the_window_is_not_awaited() {
        assert_eq!(story(&stream("ab", 10), "a 50, b 1, b 40, b 60, b 61").0, "b,,,,a");
    }

    #[test]
    fn one_event_from_far_ahead_moves_nothing() {
        assert_eq!(story(&stream("", 0), "a 1 2 9000 3 4").1, Some(3));
        assert_eq!(story(&stream("ab", 0), "a 1, b 9000, b 1, a 5"), ("b,,,b".into(), Some(1)));
    }
}
