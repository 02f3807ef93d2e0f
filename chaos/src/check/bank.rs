//! Transactions: every audit shows the bank as some whole transfers have left it, each once.

use std::collections::BTreeMap;

use super::{Guarantee, Violation};
use crate::history::{Banking, Books, Deed, History};

pub fn check(history: &History) -> impl Iterator<Item = Violation> {
    history.bank.iter().filter_map(|audit| {
        let Deed::Audit(Some(books)) = &audit.deed else { return None };
        let (flaw, witness) = flaw(books, audit, &history.bank)?;
        Some(Violation::new(Guarantee::Transactions, flaw).shown_by(witness).shown_by([audit]))
    })
}

fn flaw<'a>(
    books: &Books,
    audit: &Banking,
    all: &'a [Banking],
) -> Option<(&'static str, Option<&'a Banking>)> {
    let mut implied = vec![Books::OPENING_BALANCE; Books::ACCOUNTS];
    let total = |balances: &[i64]| {
        (balances.len(), balances.iter().map(|it| i128::from(*it)).sum::<i128>())
    };
    if total(&books.balances) != total(&implied) {
        return Some(("the bank's total has changed", None));
    }
    let runs = books.receipts.as_ref()?;
    let counted =
        runs.iter().flat_map(|(numbers, count)| numbers.clone().map(move |it| (it, *count)));
    let mut counts: BTreeMap<_, _> = counted.take(all.len() + 1).collect();
    for transfer in all {
        let Deed::Transfer { number, from, to, amount, is_in_doubt } = transfer.deed else {
            continue;
        };
        let flaw = match counts.remove(&number) {
            None if transfer.error.is_none() && transfer.ended < audit.began => {
                "a committed transfer is missing"
            }
            None => continue,
            Some(count) if count != 1 => "a transfer was made more than once",
            Some(_) if transfer.error.is_some() && !is_in_doubt => {
                "a transfer that was refused was made"
            }
            Some(_) if audit.ended < transfer.began => "a transfer was seen before it began",
            Some(_) => {
                for (account, change) in [(from, amount.saturating_neg()), (to, amount)] {
                    implied
                        .get_mut(account)
                        .into_iter()
                        .for_each(|it| *it = it.saturating_add(change));
                }
                continue;
            }
        };
        return Some((flaw, Some(transfer)));
    }
    match counts.is_empty() {
        true => (implied != books.balances)
            .then_some(("the balances are not those of whole transfers", None)),
        false => Some(("there is a receipt for no transfer", None)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::history::Time;

    /// Transfer 0 has moved 5 from the first account to the second before the audit, and ended so.
    fn verdict(error: Option<bool>, moved: [i64; 2], count: Option<i64>) -> Option<String> {
        let at =
            |time, deed, error| Banking { began: Time(time), ended: Time(time + 1), deed, error };
        let transfer = Deed::Transfer {
            number: 0,
            from: 0,
            to: 1,
            amount: 5,
            is_in_doubt: error == Some(true),
        };
        let mut balances = vec![Books::OPENING_BALANCE; Books::ACCOUNTS];
        (balances[0], balances[1]) = (balances[0] - moved[0], balances[1] + moved[1]);
        let books =
            Books { balances, receipts: Some(Vec::from_iter(count.map(|count| (0..1, count)))) };
        let bank = vec![
            at(0, transfer, error.map(|_| "failed".into())),
            at(2, Deed::Audit(Some(books)), None),
        ];
        let found = check(&History { bank, ..History::default() }).next();
        found.and_then(|it| it.detail.lines().next().map(String::from))
    }

    #[test]
    fn a_transfer_is_there_whole_and_once_unless_it_has_failed() {
        for (error, moved, count, flaw) in [
            (None, [5, 5], Some(1), None),
            (Some(true), [5, 5], Some(1), None),
            (Some(true), [0, 0], None, None),
            (None, [5, 0], Some(1), Some("total")),
            (None, [0, 0], None, Some("missing")),
            (None, [10, 10], Some(2), Some("more than once")),
            (None, [0, 0], Some(1), Some("whole transfers")),
            (Some(false), [5, 5], Some(1), Some("refused")),
        ] {
            let found = verdict(error, moved, count);
            assert_eq!(found.is_some(), flaw.is_some(), "{found:?}");
            assert!(found.iter().zip(flaw).all(|(found, flaw)| found.contains(flaw)), "{found:?}");
        }
    }
}
