//! Whose work a node runs next: that of the highest priority, and among equals whoever has had least
//! lately. So that nobody starves, those who are passed over earn a share of the time.

use dunlin_query::stream::Priority;

const SHARE_OF_THE_REST: f64 = 0.1;
/// Seconds. What they have earned and not used does not pile up.
const MAX_EARNED: f64 = 0.02;

#[derive(Clone, Copy)]
pub struct Claim {
    pub priority: Priority,
    /// The seconds that it has lately had.
    pub served: f64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Title {
    /// Nobody of a lower priority waits.
    Uncontested,
    OverOthers,
    Earned,
}

/// The seconds that the lower priorities are owed.
#[derive(Default)]
pub struct Earnings(f64);

impl Earnings {
    pub fn next(&self, waiting: &[Claim]) -> Option<(usize, Title)> {
        let top = waiting.iter().map(|it| it.priority).max()?;
        let title = match waiting.iter().any(|it| it.priority < top) {
            false => Title::Uncontested,
            true if self.0 > 0.0 => Title::Earned,
            true => Title::OverOthers,
        };
        let entitled = |(_, it): &(usize, &Claim)| (it.priority < top) == (title == Title::Earned);
        let least = waiting.iter().enumerate().filter(entitled);
        least.min_by(|a, b| a.1.served.total_cmp(&b.1.served)).map(|(number, _)| (number, title))
    }

    pub fn charge(&mut self, title: Title, seconds: f64) {
        self.0 = MAX_EARNED.min(match title {
            Title::Uncontested => self.0,
            Title::OverOthers => self.0 + seconds * SHARE_OF_THE_REST / (1.0 - SHARE_OF_THE_REST),
            Title::Earned => self.0 - seconds,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each always has work, in slices of so many milliseconds. Returns their per cent of the time.
    fn shares(all: &[(u8, f64)]) -> Vec<f64> {
        let claim = |it: &(u8, f64)| Claim { priority: Priority(it.0), served: 0.0 };
        let (mut claims, mut earnings) = (Vec::from_iter(all.iter().map(claim)), Earnings(0.0));
        for _ in 0..20_000 {
            let (number, title) = earnings.next(&claims).unwrap();
            claims[number].served += all[number].1 / 1e3;
            earnings.charge(title, all[number].1 / 1e3);
        }
        let total: f64 = claims.iter().map(|it| it.served).sum();
        claims.iter().map(|it| (100.0 * it.served / total).round()).collect()
    }

    #[test]
    fn equals_get_equal_time_however_long_their_slices() {
        assert_eq!(shares(&[(1, 1.0), (1, 20.0)]), [50.0, 50.0]);
    }

    #[test]
    fn the_highest_priority_gets_nine_tenths_and_nobody_starves() {
        assert_eq!(shares(&[(0, 5.0), (9, 2.0), (3, 30.0)]), [5.0, 90.0, 5.0]);
    }
}
