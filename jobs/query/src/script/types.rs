//! Columns and their types, as `EXTRACT`, `PRODUCE`, `DECLARE` and `CREATE` name them.

use arrow::datatypes::{DECIMAL128_MAX_PRECISION, DataType, Field, TimeUnit};
use datafusion::sql::sqlparser::tokenizer::Token;

use super::{Location, Mistake, Name, tokens::Tokens};
use crate::{
    cell::{UTC, map_of},
    error::no_such,
};

const MAX_DEPTH: usize = 20;
pub(super) const MAX_COLUMNS: usize = 10_000;
const NAMES: &str = "string long int short byte double float decimal bool date time timestamp timestamptz binary struct map";

impl Tokens {
    pub fn data_type(&mut self) -> Result<DataType, Mistake> {
        self.type_within(MAX_DEPTH)
    }

    /// Each `name:type`, or `name type` as in SQL.
    pub fn columns(&mut self) -> Result<Vec<(Location, Field)>, Mistake> {
        self.columns_within(MAX_DEPTH)
    }

    fn columns_within(&mut self, depth: usize) -> Result<Vec<(Location, Field)>, Mistake> {
        let mut names = std::collections::BTreeSet::new();
        self.enclosed_list(|tokens| {
            let Name { at, text } = tokens.name("a column and its type, as in ip:string")?;
            if !names.insert(text.clone()) {
                return Err(Mistake::new(at, format!("`{text}` is named twice")));
            } else if names.len() > MAX_COLUMNS {
                return Err(Mistake::new(at, format!("there are more than {MAX_COLUMNS} columns")));
            }
            tokens.take(Token::Colon);
            Ok((at, Field::new(text, tokens.type_within(depth)?, true)))
        })
    }

    fn type_within(&mut self, mut depth: usize) -> Result<DataType, Mistake> {
        let at = self.at();
        let deeper = |depth: usize| {
            depth.checked_sub(1).ok_or(Mistake::new(at, "the type is nested too deeply"))
        };
        let mut data_type = if self.take(Token::LBrace) {
            let fields = self.columns_within(deeper(depth)?)?;
            self.expect(Token::RBrace)?;
            DataType::Struct(fields.into_iter().map(|(_, field)| field).collect())
        } else if self.take_words("STRUCT") {
            let field = |tokens: &mut Self| {
                let name = tokens.name("a field and its type")?;
                tokens.take(Token::Colon);
                Ok(Field::new(name.text, tokens.type_within(deeper(depth)?)?, true))
            };
            DataType::Struct(self.bracketed(|tokens| tokens.list(field))?.into())
        } else if self.take_words("MAP") {
            self.bracketed(|tokens| {
                let key = tokens.type_within(deeper(depth)?)?;
                tokens.expect(Token::Comma)?;
                Ok(map_of(key, tokens.type_within(deeper(depth)?)?))
            })?
        } else if self.take_words("ARRAY") {
            DataType::new_list(self.bracketed(|tokens| tokens.type_within(deeper(depth)?))?, true)
        } else {
            self.plain_type()?
        };
        while self.take(Token::LBracket) {
            self.expect(Token::RBracket)?;
            (depth, data_type) = (deeper(depth)?, DataType::new_list(data_type, true));
        }
        Ok(data_type)
    }

    /// Between `(` and `)`, or `<` and `>`.
    fn bracketed<T>(
        &mut self,
        inside: impl FnOnce(&mut Self) -> Result<T, Mistake>,
    ) -> Result<T, Mistake> {
        let close = if self.take(Token::Lt) {
            Token::Gt
        } else {
            self.expect(Token::LParen).map(|()| Token::RParen)?
        };
        let inside = inside(self)?;
        match self.0.front_mut().map(|it| &mut it.token) {
            Some(both @ Token::ShiftRight) if close == Token::Gt => *both = Token::Gt,
            _ => self.expect(close)?,
        }
        Ok(inside)
    }

    fn plain_type(&mut self) -> Result<DataType, Mistake> {
        for (words, data_type) in [
            ("DOUBLE PRECISION", DataType::Float64),
            (
                "TIMESTAMP WITH TIME ZONE",
                DataType::Timestamp(TimeUnit::Microsecond, Some(UTC.into())),
            ),
        ] {
            if self.take_words(words) {
                return Ok(data_type);
            }
        }
        let Name { at, text } = self.name("a type, such as string or long")?;
        Ok(match text.to_lowercase().as_str() {
            "varchar" | "char" if self.take(Token::LParen) => {
                // The length is not enforced.
                self.text("a length", |it| {
                    if let Token::Number(text, _) = it { Some(text) } else { None }
                })?;
                self.expect(Token::RParen).map(|()| DataType::Utf8)?
            }
            "string" | "varchar" | "char" | "text" => DataType::Utf8,
            "long" | "bigint" => DataType::Int64,
            "int" | "integer" => DataType::Int32,
            "short" | "smallint" => DataType::Int16,
            "byte" | "tinyint" => DataType::Int8,
            "double" => DataType::Float64,
            "float" | "real" => DataType::Float32,
            "bool" | "boolean" => DataType::Boolean,
            "date" => DataType::Date32,
            "timestamp" | "datetime" => DataType::Timestamp(TimeUnit::Microsecond, None),
            "timestamptz" => DataType::Timestamp(TimeUnit::Microsecond, Some(UTC.into())),
            "time" => DataType::Time64(TimeUnit::Microsecond),
            "binary" | "bytea" | "blob" => DataType::Binary,
            "decimal" | "numeric" => {
                let wrong = || {
                    Mistake::new(
                        at,
                        "a decimal has up to 38 digits, and says how many, as in decimal(10, 2)",
                    )
                };
                let digits = |tokens: &mut Self| match tokens.0.pop_front().map(|it| it.token) {
                    Some(Token::Number(text, _)) => text.parse::<u8>().map_err(|_| wrong()),
                    _ => Err(wrong()),
                };
                match self.enclosed_list(digits)?[..] {
                    [all @ 1..=DECIMAL128_MAX_PRECISION] => DataType::Decimal128(all, 0),
                    [all @ 1..=DECIMAL128_MAX_PRECISION, after] if after <= all => {
                        DataType::Decimal128(all, after as i8)
                    }
                    _ => return Err(wrong()),
                }
            }
            _ => return Err(Mistake::new(at, no_such("type", &text, NAMES.split(' ')))),
        })
    }
}
