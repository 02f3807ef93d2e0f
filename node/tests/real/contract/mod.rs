//! The public interface, written out. A line that leaves one of these files is a broken promise.
//!
//! `UPDATE_EXPECT=1 cargo test --workspace contract::` writes them anew.

mod api;
mod commands;
mod json;
