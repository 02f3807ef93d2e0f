//! How streams and queries are doing. It is all read from the ends of their books, so it needs no
//! node in particular, and is as true of a query that is paused or stuck.

mod columns;
mod health;
mod queries;
mod streams;

pub use self::{
    queries::{fragments, queries},
    streams::streams,
};
