//! What one home does with one register: a pure state machine, so a test can drive it.

use serde::{Deserialize, Serialize};

use super::{Accepted, Ballot};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ask {
    /// What have you accepted?
    Peek,
    /// The same, and promise to accept nothing below this ballot.
    Prepare(Ballot),
    Accept(Accepted),
}

/// The ballots that a home has on disk for one register.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Acceptor {
    pub promised: Ballot,
    pub accepted: Ballot,
}

/// What the home must do. Anything to be stored must be fsynced before it answers.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Effect {
    Report,
    PromiseAndReport(Ballot),
    Accept(Accepted),
    Refuse { outbid_by: Ballot },
}

impl Acceptor {
    pub fn step(self, ask: Ask) -> Effect {
        // Accepting is a promise too: the prepare that came with it may have been lost.
        let floor = self.promised.max(self.accepted);
        match ask {
            Ask::Peek => Effect::Report,
            Ask::Prepare(ballot) if ballot >= floor => Effect::PromiseAndReport(ballot),
            Ask::Accept(accepted) if accepted.ballot >= floor => Effect::Accept(accepted),
            Ask::Prepare(_) | Ask::Accept(_) => Effect::Refuse { outbid_by: floor },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Epoch, register::Value};

    fn ballot(epoch: u64, round: u64) -> Ballot {
        Ballot { epoch: Epoch(epoch), round, ..Ballot::default() }
    }

    fn accept(ballot: Ballot) -> Ask {
        Ask::Accept(Accepted { ballot, value: Value::default() })
    }

    #[test]
    fn nothing_below_a_promise_or_an_acceptance_gets_through() {
        let (low, high) = (ballot(1, 4), ballot(1, 5));
        for acceptor in
            [Acceptor { promised: high, accepted: low }, Acceptor { promised: low, accepted: high }]
        {
            assert_eq!(acceptor.step(Ask::Prepare(low)), Effect::Refuse { outbid_by: high });
            assert_eq!(acceptor.step(accept(low)), Effect::Refuse { outbid_by: high });
            assert!(matches!(acceptor.step(accept(high)), Effect::Accept(_)));
        }
    }

    #[test]
    fn any_ballot_of_a_later_epoch_outbids_an_earlier_one() {
        let acceptor = Acceptor { promised: ballot(1, 900), ..Acceptor::default() };
        assert_eq!(
            acceptor.step(Ask::Prepare(ballot(2, 1))),
            Effect::PromiseAndReport(ballot(2, 1))
        );
    }
}
