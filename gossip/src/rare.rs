//! Marks on the paths that only faults lead to, so that the simulator can tell which it has missed.

use std::{cell::RefCell, collections::BTreeSet};

thread_local! {
    static NOTED: RefCell<BTreeSet<Rare>> = RefCell::default();
}

/// What has happened when the path is taken.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rare(pub &'static str);

impl Rare {
    pub fn note(self) {
        tracing::debug!("{}", self.0);
        NOTED.with_borrow_mut(|noted| noted.insert(self));
    }

    /// Those that this thread has noted since the last call.
    pub fn take_noted() -> BTreeSet<Self> {
        NOTED.take()
    }
}

/// Declares a crate's rare paths, and `ALL` of them.
#[macro_export]
macro_rules! rare_paths {
    ($($name:ident = $text:literal;)*) => {
        $(pub(crate) const $name: $crate::Rare = $crate::Rare($text);)*
        pub const ALL: &[$crate::Rare] = &[$($name),*];
    };
}
