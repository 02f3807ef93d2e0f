//! What to do when there is more work than machine. Each policy is a function of statistics, and knows
//! nothing of books, calls or clocks.
//!
//! | Who asks | | |
//! |---|---|---|
//! | A node's scheduler | [`turns`] | whose work runs next |
//! | A fragment | [`filters`], [`triage`], [`pressure`] | in which order it tests rows, and which events can wait |
//! | The steward | [`balance`], [`shedding`] | which fragment moves, and how much each query sheds |

pub mod balance;
pub mod filters;
pub mod pressure;
pub mod shedding;
pub mod triage;
pub mod turns;
