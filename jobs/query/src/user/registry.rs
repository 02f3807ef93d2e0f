//! The Rust code that a node has been given, by role and name.

use std::{collections::BTreeMap, sync::Arc};

use super::{Argument, Role};
use crate::cell::{Row, Value};

/// What a script's Rust code calls with each row that it makes.
pub type Emit<'a> = &'a mut dyn FnMut(Row);
/// What a script's Rust code returns. An error fails the job, and is shown with its input row.
pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;
pub(super) type Code = Arc<dyn Fn(Vec<Argument>, Emit) -> Outcome<Value> + Send + Sync>;
type Rows<'a> = &'a mut dyn Iterator<Item = Row>;

#[derive(Clone, Default)]
pub struct Registry(BTreeMap<(Role, String), Code>);

impl Registry {
    pub(super) fn get(&self, role: Role, name: &str) -> Option<Code> {
        self.0.get(&(role, name.to_lowercase())).cloned()
    }

    pub(super) fn names(&self) -> Vec<(Role, String)> {
        self.0.keys().cloned().collect()
    }

    /// `code` returns `None` if the arguments are not those of its role.
    fn add<T: Into<Value>>(
        &mut self,
        role: Role,
        name: &str,
        code: impl Fn(&mut [Argument], Emit) -> Option<Outcome<T>> + Send + Sync + 'static,
    ) {
        let code: Code = Arc::new(move |mut arguments, emit| {
            code(&mut arguments, emit).ok_or("it was given the wrong arguments")?.map(Into::into)
        });
        self.0.insert((role, name.to_lowercase()), code);
    }

    pub fn extractor(
        &mut self,
        name: &str,
        code: impl Fn(&str, Emit) -> Outcome + Send + Sync + 'static,
    ) {
        self.add(Role::Extractor, name, move |arguments, emit| match arguments {
            [Argument::Value(Value::Text(line))] => Some(code(line, emit).map(|()| Value::Null)),
            _ => None,
        });
    }

    pub fn processor(
        &mut self,
        name: &str,
        code: impl Fn(&Row, Emit) -> Outcome + Send + Sync + 'static,
    ) {
        self.add(Role::Processor, name, move |arguments, emit| match arguments {
            [Argument::Value(Value::Row(row))] => Some(code(row, emit).map(|()| Value::Null)),
            _ => None,
        });
    }

    pub fn reducer(
        &mut self,
        name: &str,
        code: impl Fn(&Row, Rows, Emit) -> Outcome + Send + Sync + 'static,
    ) {
        self.add(Role::Reducer, name, move |arguments, emit| match arguments {
            [Argument::Value(Value::Row(key)), Argument::Rows(rows)] => {
                Some(code(key, rows, emit).map(|()| Value::Null))
            }
            _ => None,
        });
    }

    pub fn combiner(
        &mut self,
        name: &str,
        code: impl Fn(&Row, Rows, Rows, Emit) -> Outcome + Send + Sync + 'static,
    ) {
        self.add(Role::Combiner, name, move |arguments, emit| match arguments {
            [Argument::Value(Value::Row(key)), Argument::Rows(left), Argument::Rows(right)] => {
                Some(code(key, left, right, emit).map(|()| Value::Null))
            }
            _ => None,
        });
    }

    pub fn outputter(
        &mut self,
        name: &str,
        code: impl Fn(&Row) -> Outcome<String> + Send + Sync + 'static,
    ) {
        self.add(Role::Outputter, name, move |arguments, _| match arguments {
            [Argument::Value(Value::Row(row))] => Some(code(row)),
            _ => None,
        });
    }

    pub fn function(
        &mut self,
        name: &str,
        code: impl Fn(&[Value]) -> Outcome<Value> + Send + Sync + 'static,
    ) {
        let value = |argument: &mut Argument| match argument {
            Argument::Value(value) => Some(std::mem::take(value)),
            Argument::Rows(_) => None,
        };
        self.add(Role::Function, name, move |arguments, _| {
            Some(code(&arguments.iter_mut().map(value).collect::<Option<Vec<_>>>()?))
        });
    }
}
