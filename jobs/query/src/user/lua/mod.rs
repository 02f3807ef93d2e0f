//! Lua, as Luau in a sandbox: no files, no clock, no way to load code, and limits on time and memory.

mod clock;
mod values;

use std::{
    cell::{Cell, RefCell},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use bytesize::ByteSize;
use mlua::{
    Function, Lua, LuaOptions, MultiValue, StdLib, Table, Variadic, VmState, chunk::ChunkMode,
};
use serde::{Deserialize, Serialize};

use self::clock::Clock;
use super::{Argument, Receiver};
use crate::{
    cell::Value,
    error::excerpt,
    host::Host,
    options::{self, Options},
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);
const DEFAULT_MEMORY_BYTES: usize = 256 << 20;
const MAX_MESSAGE_CHARS: usize = 1000;

/// Makes `row.IP` stand for `row.ip`.
const ANY_CASE: &str = "
local lower, next, type, rawget, rawset = string.lower, next, type, rawget, rawset
local function spelled(row, key)
    if type(key) ~= 'string' then return key end
    for name in next, row do
        if type(name) == 'string' and #name == #key and lower(name) == lower(key) then return name end
    end
    return key
end
return table.freeze({
    __index = function(row, key) return rawget(row, spelled(row, key)) end,
    __newindex = function(row, key, value) rawset(row, spelled(row, key), value) end,
})";

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Chunk {
    pub first_line: u64,
    pub source: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LuaCode {
    pub chunks: Vec<Chunk>,
    /// Of processor time, for one row.
    timeout: Duration,
    memory_bytes: usize,
}

impl Default for LuaCode {
    fn default() -> Self {
        Self { chunks: Vec::new(), timeout: DEFAULT_TIMEOUT, memory_bytes: DEFAULT_MEMORY_BYTES }
    }
}

impl LuaCode {
    pub fn limited_by(&self, options: &mut Options) -> Self {
        Self {
            chunks: self.chunks.clone(),
            timeout: options.take("timeout", options::duration).unwrap_or(self.timeout),
            memory_bytes: options.take("memory", options::size).unwrap_or(self.memory_bytes),
        }
    }

    /// Runs it, and returns the names of the functions that it has defined.
    pub fn functions(&self) -> Result<Vec<String>, String> {
        let machine = Machine::start(self, None)?;
        let mut names: Vec<_> = machine
            .lua
            .globals()
            .pairs::<String, Function>()
            .flatten()
            .map(|(name, _)| name)
            .collect();
        names.sort();
        Ok(names)
    }
}

struct Machine {
    lua: Lua,
    clock: Arc<Clock>,
    memory_bytes: usize,
    any_case: Table,
}

/// Blames the line of Lua that is `level` calls up.
fn failure(lua: &Lua, level: usize, cause: &str) -> mlua::Error {
    let line = lua.inspect_stack(level, |frame| frame.current_line()).flatten();
    mlua::Error::runtime(line.map_or(cause.into(), |line| format!("script:{line}: {cause}")))
}

impl Machine {
    fn start(code: &LuaCode, host: Option<&Arc<Host>>) -> Result<Self, String> {
        let machine = Self::empty(code, host).map_err(|error| error.to_string())?;
        for Chunk { first_line, source } in &code.chunks {
            // So that Lua counts lines as the script does.
            let source = "\n".repeat(first_line.saturating_sub(1) as usize) + source;
            let chunk = machine.lua.load(source).set_name("=script").set_mode(ChunkMode::Text);
            chunk.exec().map_err(|error| machine.describe(&error))?;
        }
        Ok(machine)
    }

    fn empty(code: &LuaCode, host: Option<&Arc<Host>>) -> mlua::Result<Self> {
        let libraries = StdLib::TABLE
            | StdLib::STRING
            | StdLib::UTF8
            | StdLib::BIT
            | StdLib::MATH
            | StdLib::COROUTINE;
        let lua = Lua::new_with(libraries, LuaOptions::new())?;
        for name in ["require", "loadstring", "getfenv", "setfenv"] {
            lua.globals().raw_remove(name)?;
        }
        let listener = host.cloned();
        let print = move |_: &Lua, values: Variadic<mlua::Value>| {
            let words = values
                .iter()
                .map(|it| Ok(excerpt(&it.to_string()?)))
                .collect::<mlua::Result<Vec<_>>>()?;
            listener.iter().for_each(|host| {
                host.remark(format!("Lua printed: {}", excerpt(&words.join(" "))))
            });
            Ok(())
        };
        lua.globals().set("print", lua.create_function(print)?)?;
        // A vertex that is run again must give the same rows.
        lua.load("math.randomseed(...)").call::<()>(host.map_or(0, |host| host.vertex() as u32))?;
        let any_case = lua.load(ANY_CASE).eval()?;
        lua.sandbox(true)?;

        let memory_bytes = host.map_or(code.memory_bytes, |it| {
            code.memory_bytes.min(it.facilities.vertex_memory_bytes)
        });
        lua.set_memory_limit(memory_bytes)?;
        let (clock, host, timeout) =
            (Arc::new(Clock::new(code.timeout)), host.cloned(), code.timeout);
        let watched = clock.clone();
        lua.set_interrupt(move |lua| {
            if host.as_ref().is_some_and(|host| host.is_cancelled.load(Relaxed)) {
                Err(failure(lua, 0, "the job has ended"))
            } else if watched.has_run_out() {
                let cause = format!("it ran for more than {timeout:?} on one row; if that is no endless loop, give it (timeout = '1m')");
                Err(failure(lua, 0, &cause))
            } else {
                Ok(VmState::Continue)
            }
        });
        Ok(Self { lua, clock, memory_bytes, any_case })
    }

    fn describe(&self, error: &mlua::Error) -> String {
        let message = match error {
            mlua::Error::CallbackError { cause, .. } => return self.describe(cause),
            mlua::Error::MemoryError(_) => {
                self.clock.stop();
                let limit = ByteSize(self.memory_bytes as u64);
                return format!(
                    "it needs more than its {limit} of memory; (memory = '1GiB') allows more, up to a vertex's share"
                );
            }
            mlua::Error::RuntimeError(message) | mlua::Error::SyntaxError { message, .. } => {
                message.clone()
            }
            other => other.to_string(),
        };
        let message = message.split("\nstack traceback:").next().unwrap_or_default();
        let message =
            message.strip_prefix("script:").map_or(message.into(), |rest| format!("line {rest}"));
        message
            .chars()
            .take(MAX_MESSAGE_CHARS)
            .map(|c| if c.is_control() { ' ' } else { c })
            .collect()
    }
}

pub struct Sandbox {
    machine: Machine,
    function: Function,
}

impl Sandbox {
    pub fn new(code: &LuaCode, name: &str, host: &Arc<Host>) -> Result<Self, String> {
        let machine = Machine::start(code, Some(host))?;
        Ok(Self {
            function: machine.lua.globals().get(name).map_err(|error| machine.describe(&error))?,
            machine,
        })
    }

    pub fn is_spent(&self) -> bool {
        self.machine.clock.is_stopped()
    }

    pub fn call(
        &self,
        arguments: Vec<Argument>,
        receiver: Option<Receiver>,
    ) -> Result<Value, String> {
        let Machine { lua, clock, any_case, .. } = &self.machine;
        // `pcall` must not hide that a row was lost.
        let (refusal, has_emitted) = (RefCell::new(None), Cell::new(false));
        clock.note_progress();
        let outcome = lua.scope(|scope| {
            let mut given = MultiValue::with_capacity(arguments.len() + 1);
            for argument in arguments {
                given.push_back(match argument {
                    Argument::Value(value) => values::to_lua(lua, &value, any_case)?,
                    Argument::Rows(rows) => {
                        mlua::Value::Function(scope.create_function_mut(move |lua, ()| {
                            let row = rows.next().inspect(|_| clock.note_progress());
                            values::to_lua(lua, &row.map_or(Value::Null, Value::Row), any_case)
                        })?)
                    }
                });
            }
            let Some(receive) = receiver else {
                return values::from_lua(self.function.call(given)?).map_err(mlua::Error::runtime);
            };
            let (refusal, has_emitted) = (&refusal, &has_emitted);
            let emit = move |lua: &Lua, row| {
                has_emitted.set(true);
                let received = values::from_lua(row).and_then(&mut *receive);
                received
                    .map_err(|cause| refusal.borrow_mut().insert(failure(lua, 1, &cause)).clone())
            };
            given.push_back(mlua::Value::Function(scope.create_function_mut(emit)?));
            match self.function.call(given)? {
                mlua::Value::Table(_) if !has_emitted.get() => Err(mlua::Error::runtime(
                    "it returns a row, which only `emit(row)` would pass on",
                )),
                _ => Ok(Value::Null),
            }
        });
        refusal.take().map_or(outcome, Err).map_err(|error| self.machine.describe(&error))
    }
}
