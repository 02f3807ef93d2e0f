//! What DataFusion finds wrong with a query, in words that help.

use std::collections::BTreeSet;

use datafusion::{catalog::TableProvider, common::SchemaError, error::DataFusionError};

use super::{Scope, habits};
use crate::{Error, error::no_such, script::Location};

const SHOWN_DOUBTS: usize = 3;

impl Scope<'_> {
    /// Points at the token that DataFusion blames, or else at `start`.
    pub(super) fn planning_mistake(&self, start: Location, error: DataFusionError) -> Error {
        let first = error.iter().next().unwrap_or(&error);
        let span = first
            .diagnostic()
            .and_then(|diagnostic| diagnostic.span)
            .filter(|span| span.start.line > 0);
        let at = span.map_or(start, |span| Location::new(span.start.line, span.start.column));
        if let DataFusionError::SchemaError(cause, _) = first.find_root()
            && let SchemaError::FieldNotFound { field, valid_fields } = &**cause
            && valid_fields.iter().all(|it| it.name != field.name)
        {
            let mut seen = BTreeSet::new();
            let names = valid_fields.iter().map(|it| &it.name).filter(|it| seen.insert(*it));
            let is_empty = valid_fields.is_empty()
                && self.binder.tables.last().is_some_and(|it| it.schema().fields().is_empty());
            return self.mistake(
                at,
                no_such("column", &field.name, names)
                    + match valid_fields.is_empty() {
                        _ if is_empty => ": the file is empty",
                        true => "; text goes in single quotes",
                        // Only a name in double quotes keeps its capitals.
                        _ if field.name.contains(char::is_uppercase) => {
                            "\n  text goes in single quotes"
                        }
                        false => "",
                    },
            );
        }
        match error.into() {
            Error::Failed(message) if let Some(advice) = habits::advice(&message) => {
                self.mistake(at, format!("{message}\n  {advice}"))
            }
            Error::Failed(message) if message.contains("Utf8") => {
                self.mistake(at, shortened(&message) + &self.doubts())
            }
            Error::Failed(message) => self.mistake(at, shortened(&message)),
            other => other,
        }
    }

    /// Why the columns that the statement names are text.
    fn doubts(&self) -> String {
        let mut doubts = Vec::new();
        for table in self.binder.tables.iter().rev() {
            let schema = table.schema();
            let named = schema
                .fields()
                .iter()
                .enumerate()
                .filter(|(_, it)| self.words.contains(&it.name().to_lowercase()));
            doubts.extend(named.filter_map(|(column, _)| table.doubt(column)));
        }
        // Numbers that are written in some other way have digits, and names seldom do.
        let has_digits = |doubt: &str| {
            doubt.rsplit_once("since").is_some_and(|(_, cause)| cause.contains(char::is_numeric))
        };
        doubts.sort_by_key(|(doubt, is_grave)| (!is_grave, !has_digits(doubt)));
        doubts.iter().take(SHOWN_DOUBTS).map(|(doubt, _)| format!("\n  {doubt}")).collect()
    }
}

/// Without the complaint about each of a function's signatures.
fn shortened(message: &str) -> String {
    message.find("No function matches").map_or(message, |start| &message[start..]).into()
}
