//! Users' code: Lua from the script, Rust that a node has registered, and programs.
//!
//! Lua and Rust play the same six [`Role`]s, and are called in one way, through a [`Routine`].

mod abilities;
mod apply;
mod collector;
mod extractor;
mod function;
mod groups;
mod lua;
mod program;
mod registry;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use self::lua::Sandbox;
pub use self::{
    abilities::Abilities,
    apply::{ApplyExec, Step},
    extractor::UserExtractor,
    function::{Declaration, UserFunction},
    groups::Grouping,
    lua::{Chunk, LuaCode},
    program::{Program, Resource},
    registry::{Emit, Outcome, Registry},
};
use crate::{
    Error,
    cell::{Row, Value},
    error::excerpt,
    host::Host,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Role {
    Extractor,
    Processor,
    Reducer,
    Combiner,
    Outputter,
    Function,
}

impl Role {
    pub fn noun(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct UserCode {
    pub name: String,
    pub role: Role,
    /// `None` if it is Rust.
    pub lua: Option<LuaCode>,
    /// Where the script uses it, as in `line 5`.
    pub place: String,
}

pub enum Argument<'a> {
    Value(Value),
    Rows(&'a mut dyn Iterator<Item = Row>),
}

/// Takes a row that user code has made. An error ends the call.
type Receiver<'a> = &'a mut dyn FnMut(Value) -> Result<(), String>;

enum Body {
    Lua(Sandbox),
    Rust(registry::Code),
}

/// User code that is ready to be called. It may keep its thread for seconds.
pub struct Routine {
    body: Body,
    subject: String,
}

impl Routine {
    pub fn new(
        UserCode { name, role, lua, place }: &UserCode,
        host: &Arc<Host>,
    ) -> Result<Self, Error> {
        let subject = format!("the {} `{name}` of {place}", role.noun());
        let body = match lua {
            Some(code) => Sandbox::new(code, name, host).map(Body::Lua),
            None => host
                .facilities
                .registry
                .get(*role, name)
                .map(Body::Rust)
                .ok_or("this node has not registered it".into()),
        };
        Ok(Self {
            body: body.map_err(|cause| format!("{subject} cannot start: {cause}"))?,
            subject,
        })
    }

    /// With a `receiver`, it is given `emit` as its last argument.
    pub fn call(
        &self,
        arguments: Vec<Argument>,
        receiver: Option<Receiver>,
    ) -> Result<Value, String> {
        let outcome = match &self.body {
            Body::Lua(sandbox) => sandbox.call(arguments, receiver),
            Body::Rust(code) => call_rust(code, arguments, receiver),
        };
        outcome.map_err(|cause| self.blame(&cause))
    }

    pub fn blame(&self, cause: &str) -> String {
        format!("{} failed: {cause}", self.subject)
    }

    /// Whether it has passed a limit, which is no fault of one row.
    pub fn is_spent(&self) -> bool {
        matches!(&self.body, Body::Lua(sandbox) if sandbox.is_spent())
    }
}

fn call_rust(
    code: &registry::Code,
    arguments: Vec<Argument>,
    mut receiver: Option<Receiver>,
) -> Result<Value, String> {
    let mut received = Ok(());
    let mut emit = |row| {
        if let (Ok(()), Some(receive)) = (&received, &mut receiver) {
            received = receive(Value::Row(row));
        }
    };
    let outcome =
        catch_unwind(AssertUnwindSafe(|| code(arguments, &mut emit))).unwrap_or_else(|panic| {
            let text = panic
                .downcast_ref::<String>()
                .map(String::as_str)
                .or(panic.downcast_ref::<&str>().copied());
            Err(format!("it panicked: {}", text.unwrap_or_default()).into())
        });
    received.and(outcome.map_err(|error| error.to_string()))
}

/// Adds to `cause` the input that it was met on.
pub fn on_row(cause: String, row: &Row) -> Error {
    const SHOWN_COLUMNS: usize = 20;
    let pair = |(name, value): (&str, &Value)| {
        format!("{} = {}", excerpt(name), excerpt(&value.to_string()))
    };
    let pairs: Vec<_> = row.iter().take(SHOWN_COLUMNS).map(pair).collect();
    Error::Failed(format!("{cause}\n  on the row {{{}}}", pairs.join(", ")))
}
