//! Values into Lua and out of it.

use mlua::{Lua, Table};

use crate::cell::{Row, Value};

/// Lua's numbers are doubles.
const MAX_EXACT: u64 = 1 << 53;
const MAX_DEPTH: usize = 32;
/// A few tables that refer to each other may unfold into any size.
const MAX_VALUE_BYTES: usize = 16 << 20;

/// Rows get `any_case` as their metatable.
pub fn to_lua(lua: &Lua, value: &Value, any_case: &Table) -> mlua::Result<mlua::Value> {
    Ok(match value {
        Value::Null => mlua::Nil,
        Value::Bool(truth) => mlua::Value::Boolean(*truth),
        Value::Int(number) if number.unsigned_abs() < MAX_EXACT => {
            mlua::Value::Number(*number as f64)
        }
        Value::Int(number) => mlua::Value::String(lua.create_string(number.to_string())?),
        Value::Float(number) => mlua::Value::Number(*number),
        Value::Text(text) => mlua::Value::String(lua.create_string(text)?),
        Value::List(list) => {
            let table = lua.create_table_with_capacity(list.len(), 0)?;
            for (position, item) in list.iter().enumerate() {
                table.raw_set(position + 1, to_lua(lua, item, any_case)?)?;
            }
            mlua::Value::Table(table)
        }
        Value::Row(row) => {
            let table = lua.create_table_with_capacity(0, row.0.len())?;
            for (name, value) in row.iter() {
                table.raw_set(name, to_lua(lua, value, any_case)?)?;
            }
            // A NULL has no key, so `any_case` would find the column that differs only in case.
            let has_twin =
                |name: &str| row.iter().any(|(it, _)| it.eq_ignore_ascii_case(name) && it != name);
            if !row.iter().any(|(name, value)| *value == Value::Null && has_twin(name)) {
                table.set_metatable(Some(any_case.clone()))?;
            }
            mlua::Value::Table(table)
        }
    })
}

pub fn from_lua(value: mlua::Value) -> Result<Value, String> {
    let mut room = MAX_VALUE_BYTES;
    unfold(value, MAX_DEPTH, &mut room)
}

fn spend(room: &mut usize, bytes: usize) -> Result<(), String> {
    *room = room.checked_sub(bytes).ok_or("a row is larger than 16 MiB")?;
    Ok(())
}

fn unfold(value: mlua::Value, depth: usize, room: &mut usize) -> Result<Value, String> {
    spend(room, size_of::<Value>())?;
    Ok(match value {
        mlua::Value::Nil => Value::Null,
        mlua::Value::Boolean(truth) => Value::Bool(truth),
        mlua::Value::Integer(number) if number.unsigned_abs() < MAX_EXACT => Value::Int(number),
        mlua::Value::Integer(number) => Value::Float(number as f64),
        mlua::Value::Number(number) => Value::Float(number),
        mlua::Value::String(text) => {
            spend(room, text.as_bytes().len())?;
            Value::Text(
                text.to_str()
                    .map_err(|_| "a string is not UTF-8: was it cut inside a character?")?
                    .to_string(),
            )
        }
        mlua::Value::Table(table) => {
            let depth =
                depth.checked_sub(1).ok_or("a table is nested too deeply, or holds itself")?;
            let (mut named, mut listed) = (Vec::new(), Vec::new());
            for pair in table.pairs() {
                let (key, value) = pair.map_err(|error| error.to_string())?;
                match (unfold(key, 0, room)?, unfold(value, depth, room)?) {
                    (Value::Text(name), value) => named.push((name.into(), value)),
                    (Value::Int(position @ 1..), value) => {
                        let position = position as usize;
                        spend(
                            room,
                            position
                                .saturating_sub(listed.len() + 1)
                                .saturating_mul(size_of::<Value>()),
                        )?;
                        listed.resize(listed.len().max(position), Value::Null);
                        listed[position - 1] = value;
                    }
                    (key, _) => {
                        return Err(format!(
                            "a table has the key {key}, which is neither a name nor a position"
                        ));
                    }
                }
            }
            match (named.is_empty(), listed.is_empty()) {
                (true, _) => Value::List(listed),
                (false, true) => Value::Row(Row(named)),
                (false, false) => return Err("a table has both names and positions".into()),
            }
        }
        other => return Err(format!("a {} is no value of a row", other.type_name())),
    })
}
