//! What the bank's tellers and auditors were told.

use std::{fmt, ops::Range};

use serde::{Deserialize, Serialize};

use super::Time;

/// One transaction on the bank's dataframe.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Banking {
    pub began: Time,
    pub ended: Time,
    pub deed: Deed,
    pub error: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Deed {
    /// It also counts up the receipt of its number. After an error it may have landed only if it `is_in_doubt`.
    Transfer { number: u64, from: usize, to: usize, amount: i64, is_in_doubt: bool },
    /// What one query saw, unless it failed.
    Audit(Option<Books>),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Books {
    pub balances: Vec<i64>,
    /// Runs of numbers, each with its count. `None` if only the accounts were looked up.
    pub receipts: Option<Vec<(Range<u64>, i64)>>,
}

impl Books {
    pub const ACCOUNTS: usize = 16;
    pub const OPENING_BALANCE: i64 = 1000;
}

impl fmt::Display for Banking {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} to {}: ", self.began, self.ended)?;
        match &self.deed {
            Deed::Transfer { number, from, to, amount, .. } => {
                write!(f, "transfer {number}, of {amount} from {from} to {to}")?
            }
            Deed::Audit(Some(books)) => write!(f, "audit → {:?}", books.balances)?,
            Deed::Audit(None) => f.write_str("audit")?,
        }
        self.error.iter().try_for_each(|error| write!(f, " → {error}"))
    }
}
