//! `DECLARE` and `--param`. A value takes the place of `@name` or `$1` as a literal, after the script
//! has been tokenized, so no text in it can ever be taken for script.

use std::collections::BTreeMap;

use arrow::{array::Array, datatypes::DataType, util::display::array_value_to_string};
use datafusion::{
    common::ScalarValue,
    sql::sqlparser::tokenizer::{Token, TokenWithSpan},
};

use crate::{
    cell::{Column, Spelling, type_name},
    error::{excerpt, no_such},
    script::{Mistake, is_word},
};

const MAX_SPENT_BYTES: usize = 32 << 20;

/// What becomes of a `$1` that has no value.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Unbound {
    #[default]
    Refused,
    /// The script is only being described.
    Kept,
}

#[derive(Clone, Default)]
pub struct Variables {
    unbound: Unbound,
    /// All by their names in lower case.
    declared: BTreeMap<String, Vec<Token>>,
    /// From outside the script, each with whether the script has used it.
    given: BTreeMap<String, (ScalarValue, bool)>,
}

fn text_of(value: &ScalarValue) -> Result<String, String> {
    let array = value.to_array().map_err(|error| error.to_string())?;
    array_value_to_string(&array, 0).map_err(|error| error.to_string())
}

fn literal(value: &ScalarValue) -> Result<Vec<Token>, String> {
    let (text, data_type) = (text_of(value)?, value.data_type());
    let cast = |inner: Vec<Token>| {
        let after = [Token::Comma, Token::SingleQuotedString(data_type.to_string()), Token::RParen];
        [Token::make_word("arrow_cast", None), Token::LParen]
            .into_iter()
            .chain(inner)
            .chain(after)
            .collect()
    };
    Ok(match value {
        _ if value.is_null() => cast(vec![Token::make_keyword("NULL")]),
        _ if data_type.is_string() => vec![Token::SingleQuotedString(text)],
        ScalarValue::Boolean(_) => vec![Token::make_keyword(&text)],
        ScalarValue::Int64(Some(0..)) => vec![Token::Number(text, false)],
        ScalarValue::List(list) => {
            let (items, mut tokens) = (list.value(0), vec![Token::LBracket]);
            for position in 0..items.len() {
                tokens.extend((position > 0).then_some(Token::Comma));
                tokens.extend(literal(
                    &ScalarValue::try_from_array(&items, position)
                        .map_err(|error| error.to_string())?,
                )?);
            }
            tokens.into_iter().chain([Token::RBracket]).collect()
        }
        _ if data_type.is_nested() || data_type.is_binary() => {
            return Err(format!("a variable cannot be a {}", type_name(&data_type)));
        }
        _ => cast(vec![Token::SingleQuotedString(text)]),
    })
}

/// As strictly as a file's values are read.
fn converted(value: ScalarValue, data_type: &DataType) -> Result<ScalarValue, String> {
    if value.is_null() || value.data_type() == *data_type || value.data_type().is_nested() {
        return value.cast_to(data_type).map_err(|error| error.message().into());
    }
    let (mut column, text) = (Column::new(data_type, Spelling::default()), text_of(&value)?);
    column.push_text(&text)?;
    let array =
        column.finish().ok().filter(|it| it.is_valid(0) || text.eq_ignore_ascii_case("null"));
    let value = array.and_then(|array| ScalarValue::try_from_array(&array, 0).ok());
    value.ok_or_else(|| format!("`{}` is no {}", excerpt(&text), type_name(data_type)))
}

impl Variables {
    pub fn given(values: impl IntoIterator<Item = (String, impl Into<ScalarValue>)>) -> Self {
        let entry = |(name, value): (String, _)| {
            (name.trim_start_matches('@').to_lowercase(), (Into::into(value), false))
        };
        Self { given: values.into_iter().map(entry).collect(), ..Self::default() }
    }

    pub fn with(self, unbound: Unbound) -> Self {
        Self { unbound, ..self }
    }

    /// A given value wins over the first `default`, and takes its type.
    pub fn declare(
        &mut self,
        name: &str,
        data_type: Option<DataType>,
        default: Option<ScalarValue>,
    ) -> Result<(), String> {
        let data_type =
            data_type.or(default.as_ref().map(ScalarValue::data_type)).filter(|it| !it.is_null());
        let value = self
            .take_given(name)
            .filter(|_| !self.declared.contains_key(&name.to_lowercase()))
            .or(default)
            .ok_or_else(|| format!("`{name}` needs a value: give it as --param {name}=…"))?;
        let value = data_type.map_or(Ok(value.clone()), |data_type| converted(value, &data_type));
        self.declared.insert(
            name.to_lowercase(),
            literal(&value.map_err(|cause| format!("as the value of `{name}`, {cause}"))?)?,
        );
        Ok(())
    }

    fn take_given(&mut self, name: &str) -> Option<ScalarValue> {
        let (value, is_used) = self.given.get_mut(&name.to_lowercase())?;
        *is_used = true;
        Some(value.clone())
    }

    /// A value that nothing has used is a misspelling, and the script would run on its default.
    pub fn check_given(&self) -> Result<(), String> {
        let unused = self.given.iter().find(|(_, (_, is_used))| !is_used);
        unused.map_or(Ok(()), |(name, _)| match name.parse::<usize>() {
            Ok(number) => {
                Err(format!("a value was given for parameter {number}, which is not used"))
            }
            Err(_) => Err(no_such("variable", name, self.declared.keys())),
        })
    }

    /// Like [`Variables::check_given`], before any statement has been bound.
    pub fn check_named<'a>(
        &self,
        tokens: impl Iterator<Item = &'a TokenWithSpan>,
    ) -> Result<(), String> {
        let (mut foreseen, mut declares) = (self.clone(), false);
        for TokenWithSpan { token, .. } in tokens {
            let name = match token {
                Token::Word(word) if declares => Some(word.value.trim_start_matches('@')),
                Token::Word(word) => word.value.strip_prefix('@'),
                Token::Placeholder(name) => name.strip_prefix('$'),
                _ => None,
            };
            if let Some(name) = name {
                foreseen.take_given(name);
                foreseen.declared.insert(name.to_lowercase(), Vec::new());
            }
            declares = is_word(token, "DECLARE");
        }
        foreseen.check_given()
    }

    /// The tokens of one statement, with each variable's value in its place.
    /// `spent_bytes` counts what all the variables of a script and its imports have added to it.
    pub fn bind(
        &mut self,
        tokens: Vec<TokenWithSpan>,
        spent_bytes: &mut usize,
    ) -> Result<Vec<TokenWithSpan>, Mistake> {
        let mut bound = Vec::<TokenWithSpan>::new();
        for TokenWithSpan { token, span } in tokens {
            let name = match &token {
                _ if matches!(&bound[..], [first] if is_word(&first.token, "DECLARE")) => None,
                Token::Word(word) if word.quote_style.is_none() => word.value.strip_prefix('@'),
                Token::Placeholder(name) if self.unbound == Unbound::Refused => {
                    name.strip_prefix('$')
                }
                _ => None,
            };
            let is_variable = name.is_some();
            let value =
                match name.map(|name| (name, self.declared.get(&name.to_lowercase()).cloned())) {
                    None => Ok(vec![token]),
                    Some((_, Some(value))) => Ok(value),
                    Some((name, None)) => match self.take_given(name) {
                        Some(value) => literal(&value),
                        None if name.parse::<usize>().is_ok() => {
                            Err(format!("parameter {name} has no value"))
                        }
                        None => Err(no_such(
                            "variable",
                            name,
                            self.declared.keys().chain(self.given.keys()),
                        )),
                    },
                };
            let value = value.map_err(|cause| Mistake::new(span.start, cause))?;
            if is_variable {
                *spent_bytes += value
                    .iter()
                    .map(|token| size_of::<TokenWithSpan>() + token.to_string().len())
                    .sum::<usize>();
            }
            if *spent_bytes > MAX_SPENT_BYTES {
                return Err(Mistake::new(span.start, "with its variables the script is too long"));
            }
            bound.extend(value.into_iter().map(|token| TokenWithSpan { token, span }));
        }
        Ok(bound)
    }
}
