//! `Debug` for the handles that have nothing to show, or hold a secret.

use std::fmt;

macro_rules! opaque {
    ($($name:ident $(<$lifetime:lifetime>)?),*) => {$(
        impl fmt::Debug for crate::$name $(<$lifetime>)? {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )*};
}

opaque!(Answer, Builder, Job, Listing, Vertex, Writer);
#[cfg(feature = "query")]
opaque!(Parser, Rowset<'_>, Transaction);
