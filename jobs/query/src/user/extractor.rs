//! User code that makes rows of lines.

use std::sync::Arc;

use super::{Argument, Routine, UserCode, collector::Collector};
use crate::{
    Error,
    error::excerpt,
    extract::{
        Wanted,
        text::{Decoded, Decoder},
    },
    host::Host,
};

/// Of the rows that are made of one step of text.
const MAX_BATCH_BYTES: usize = 256 << 20;

pub struct UserExtractor {
    routine: Routine,
    collector: Collector,
    /// A limit that was passed. No option skips that.
    fatal: Option<String>,
}

impl UserExtractor {
    pub fn new(code: &UserCode, wanted: &[Wanted], host: &Arc<Host>) -> Result<Self, Error> {
        let collector =
            Collector::new(&wanted.iter().map(|it| it.field.clone()).collect(), Vec::new());
        Ok(Self { routine: Routine::new(code, host)?, collector, fatal: None })
    }
}

impl Decoder for UserExtractor {
    fn push(&mut self, line: &str) -> Result<(), String> {
        if self.fatal.is_some() {
            return Ok(());
        }
        let (collector, mut made) = (&mut self.collector, 0);
        let mut receive = |row| match collector.bytes {
            ..=MAX_BATCH_BYTES => collector.push(row).map(|()| made += 1),
            _ => Err("it makes more than 256 MiB of rows from 1 MiB of lines".into()),
        };
        let Err(cause) = self.routine.call(vec![Argument::Value(line.into())], Some(&mut receive))
        else {
            return Ok(());
        };
        self.collector.columns.retract(made);
        if self.routine.is_spent() || self.collector.bytes > MAX_BATCH_BYTES {
            self.fatal = Some(format!("{cause}\n  on the line {}", excerpt(line)));
        }
        Err(cause)
    }

    fn finish(&mut self) -> Result<Decoded, Error> {
        self.fatal.take().map_or(Ok(self.collector.finish()?.into()), |cause| Err(cause.into()))
    }
}
