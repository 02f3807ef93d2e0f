//! Rules that act on lateness, and so make up for whatever a plan has got wrong. Lateness is how long
//! the oldest event has waited for a fragment, as a share of its query's `max_delay`.

/// From here on the steward takes a node to be short of time.
pub const LATE: f64 = 0.25;
/// A fragment sheds by itself in between, and all at the second.
const HURRYING: (f64, f64) = (0.4, 0.8);
/// A node that sheds is kept so late. With no queue at all it would idle between bursts.
const AIMED_AT: f64 = 0.15;
const FIRST_MENDING_SHARE: f64 = 0.05;

/// The share of its events that a fragment can afford.
pub fn affordable(lateness: f64) -> f64 {
    ((HURRYING.1 - lateness) / (HURRYING.1 - HURRYING.0)).clamp(0.0, 1.0)
}

/// The share of a node's cores to plan for: less while a queue must be worked off, more while it runs dry.
pub fn usable(lateness: f64) -> f64 {
    (1.0 + 0.2 * (AIMED_AT - lateness)).max(0.9)
}

/// Of its time, for events that it has shed. It starts slowly, since they are work for others too.
pub fn next_mending_share(share: f64, is_calm: bool) -> f64 {
    if is_calm { (2.0 * share).clamp(FIRST_MENDING_SHARE, 1.0) } else { 0.0 }
}

/// Of the events that a stream's proxies send. They sample only what every reader would shed.
pub fn next_sampling_rate(rate: f64, least: f64, most_kept_by_a_reader: f64) -> f64 {
    let next = match most_kept_by_a_reader {
        ..0.9 => rate * 0.9,
        ..1.0 => rate,
        _ => rate + 0.03,
    };
    next.clamp(least, 1.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fragment_with_thrice_the_work_settles_within_its_delay() {
        let mut lateness = 0.0;
        for _ in 0..1000 {
            let covered = 0.01 / (3.0 * affordable(lateness));
            lateness = f64::max(0.0, lateness + 0.01 - covered);
        }
        assert!(lateness < 0.8 && (affordable(lateness) - 1.0 / 3.0).abs() < 0.01, "{lateness}");
    }

    #[test]
    fn a_node_is_kept_busy_and_on_time_though_its_costs_are_misjudged() {
        for misjudged in [0.98, 1.0, 1.04] {
            let next = |late: f64, _| f64::max(0.0, late + 0.25 * (misjudged * usable(late) - 1.0));
            let settled = (0..500).fold(LATE, next);
            assert!(settled > 0.0 && settled < HURRYING.0, "{settled}");
        }
    }

    #[test]
    fn mending_speeds_up_until_someone_is_late() {
        let shares = [true, true, true, false, true].into_iter().scan(0.4, |share, is_calm| {
            *share = next_mending_share(*share, is_calm);
            Some(*share)
        });
        assert_eq!(Vec::from_iter(shares), [0.8, 1.0, 1.0, 0.0, 0.05]);
    }

    #[test]
    fn sampling_finds_the_rate_that_readers_can_take_and_keeps_to_its_bounds() {
        let settled = |from: f64, least: f64, room: f64| {
            (0..99).fold(from, |rate, _| next_sampling_rate(rate, least, (room / rate).min(1.0)))
        };
        assert!((0.4..0.45).contains(&settled(1.0, 0.1, 0.4)));
        assert_eq!([settled(1.0, 0.5, 0.1), settled(0.1, 0.1, 2.0)], [0.5, 1.0]);
    }
}
