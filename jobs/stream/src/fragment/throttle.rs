//! How much a fragment sheds: what the steward has planned, and more if it is late all the same.

use std::time::Duration;

use dunlin_query::stream::Query;
use tokio::time::Instant;

use super::{Liaison, liaison::Topic};
use crate::policy::pressure;

/// A change is told if it is so large, and no oftener.
const WORTH_TELLING: (f64, Duration) = (0.1, Duration::from_secs(1));

#[derive(Clone, Copy)]
enum State {
    Whole,
    Keeping(f64),
    Mending,
}

pub struct Throttle {
    /// The share of new rows that it takes in at once.
    pub kept: f64,
    /// Of its time, for those that it has shed.
    mending_share: f64,
    mends_again: Instant,
    told: (State, Option<Instant>),
}

impl Default for Throttle {
    fn default() -> Self {
        Self {
            kept: 1.0,
            mending_share: 1.0,
            mends_again: Instant::now(),
            told: (State::Whole, None),
        }
    }
}

impl Throttle {
    pub fn adjust(&mut self, query: &Query, liaison: &mut Liaison) {
        let (advice, waited) = (liaison.advice(), liaison.waited());
        let plan = advice.and_then(|it| it.shedding.as_ref());
        let affordable = pressure::affordable(waited.div_duration_f64(query.max_delay));
        self.kept = if query.may_shed { plan.map_or(1.0, |it| it.0) * affordable } else { 1.0 };
        self.mending_share = advice.map_or(1.0, |it| it.mending_share);

        let state = match liaison.shed {
            0 => State::Whole,
            _ if self.kept < 1.0 => State::Keeping(self.kept),
            _ => State::Mending,
        };
        let text = match (self.told.0, state) {
            _ if self.told.1.is_some_and(|it| it.elapsed() < WORTH_TELLING.1) => return,
            (State::Whole, State::Whole) | (State::Mending, State::Mending) => return,
            (State::Keeping(a), State::Keeping(b)) if (a - b).abs() < WORTH_TELLING.0 => return,
            (State::Mending, State::Keeping(kept)) if 1.0 - kept < WORTH_TELLING.0 => return,
            (_, State::Whole) => (Topic::Mending, "has taken in all that it had shed".into()),
            (_, State::Mending) => (
                Topic::Mending,
                format!("takes in {} shed events, since it is on time", liaison.shed),
            ),
            (_, State::Keeping(kept)) => {
                let late = format!("an event has waited {waited:.1?} of {:?}", query.max_delay);
                let causes = plan
                    .map(|it| it.1.clone())
                    .into_iter()
                    .chain((affordable < 1.0).then_some(late));
                let causes = Vec::from_iter(causes).join(", and ");
                (Topic::Shedding, format!("sheds {:.0}%, since {causes}", 100.0 * (1.0 - kept)))
            }
        };
        self.told = (state, Some(Instant::now()));
        liaison.decide(text.0, text.1);
    }

    pub fn may_mend(&self) -> bool {
        self.kept == 1.0 && self.mending_share > 0.0 && self.mends_again <= Instant::now()
    }

    pub fn note_mending(&mut self, spent: Duration) {
        self.mends_again = Instant::now() + spent.mul_f64(1.0 / self.mending_share - 1.0);
    }
}
