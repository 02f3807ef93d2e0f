//! User code as a scalar function of SQL.

use std::{
    fmt,
    hash::{Hash, Hasher},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use arrow::datatypes::{DataType, Field, Schema, TimeUnit};
use bytes::Bytes;
use datafusion::{
    error::Result,
    logical_expr::{
        ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, TypeSignature,
        Volatility,
    },
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Argument, Routine, UserCode, on_row};
use crate::{
    Error,
    cell::{Column, Rows, Spelling},
    host::Host,
    ipc,
};

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Declaration {
    code: UserCode,
    /// As a schema: what it returns, and then its arguments.
    types: Bytes,
}

impl Declaration {
    pub fn new(code: UserCode, arguments: Vec<DataType>, returns: DataType) -> Result<Self, Error> {
        let fields: Vec<_> =
            [returns].into_iter().chain(arguments).map(|it| Field::new("", it, true)).collect();
        Ok(Self { code, types: ipc::encode_schema(&Schema::new(fields))? })
    }

    /// Without a host it can be planned with, and not called.
    pub fn function(self, host: Option<Arc<Host>>) -> Result<Arc<ScalarUDF>, Error> {
        let schema = ipc::decode_schema(&self.types)?;
        let mut types = schema.fields().iter().map(|field| field.data_type().clone());
        let returns = types.next().unwrap_or(DataType::Null);
        // It may keep state, and must not be run by the planner.
        let signature = match types.len() {
            0 => Signature::nullary(Volatility::Volatile),
            _ => {
                // SQL's own times, such as `now()`, have nanoseconds.
                let finer = types.clone().map(|it| match it {
                    DataType::Timestamp(_, zone) => DataType::Timestamp(TimeUnit::Nanosecond, zone),
                    other => other,
                });
                let mut forms = vec![finer.collect(), types.collect()];
                forms.dedup();
                Signature::one_of(
                    forms.into_iter().rev().map(TypeSignature::Exact).collect(),
                    Volatility::Volatile,
                )
            }
        };
        let name = self.code.name.to_lowercase();
        Ok(Arc::new(
            UserFunction {
                declaration: self,
                name,
                signature,
                returns,
                host,
                routine: Mutex::default(),
            }
            .into(),
        ))
    }
}

pub struct UserFunction {
    pub declaration: Declaration,
    name: String,
    signature: Signature,
    returns: DataType,
    host: Option<Arc<Host>>,
    routine: Mutex<Option<Routine>>,
}

impl UserFunction {
    fn host(&self) -> Result<&Arc<Host>, Error> {
        Ok(self
            .host
            .as_ref()
            .ok_or_else(|| format!("`{}` can be called only on rows", self.name))?)
    }

    /// Now, and not at its first call.
    pub fn start(&self) -> Result<(), Error> {
        let routine =
            tokio::task::block_in_place(|| Routine::new(&self.declaration.code, self.host()?))?;
        *self.routine.lock() = Some(routine);
        Ok(())
    }

    fn evaluate(&self, arguments: ScalarFunctionArgs) -> Result<ColumnarValue, Error> {
        let host = self.host()?;
        let routine = &mut *self.routine.lock();
        let routine = match routine {
            Some(routine) => routine,
            None => routine.insert(Routine::new(&self.declaration.code, host)?),
        };
        let arrays = arguments
            .args
            .iter()
            .map(|it| it.to_array(arguments.number_rows))
            .collect::<Result<Vec<_>>>()?;
        let names: Vec<_> = (1..=arrays.len()).map(|number| format!("argument {number}")).collect();
        let mut column = Column::new(&self.returns, Spelling::default());
        for row in Rows::of(names.iter().map(String::as_str), &arrays, arguments.number_rows)? {
            let value = routine
                .call(row.iter().map(|(_, value)| Argument::Value(value.clone())).collect(), None);
            let pushed = value
                .and_then(|value| column.push_value(&value).map_err(|cause| routine.blame(&cause)));
            if pushed.is_err() && routine.is_spent() {
                host.is_spent.store(true, Relaxed);
            }
            pushed.map_err(|cause| on_row(cause, &row))?;
        }
        Ok(ColumnarValue::Array(column.finish()?))
    }
}

impl ScalarUDFImpl for UserFunction {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.returns.clone())
    }

    fn invoke_with_args(&self, arguments: ScalarFunctionArgs) -> Result<ColumnarValue> {
        Ok(tokio::task::block_in_place(|| self.evaluate(arguments))?)
    }
}

impl fmt::Debug for UserFunction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl PartialEq for UserFunction {
    fn eq(&self, other: &Self) -> bool {
        self.declaration == other.declaration
    }
}

impl Eq for UserFunction {}

impl Hash for UserFunction {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}
