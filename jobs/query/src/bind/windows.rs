//! `TUMBLE`, `HOP` and `SESSION`, as plain SQL over a table. A batch and a continuous query get the
//! same plan, and so the same windows.

use std::sync::Arc;

use arrow::datatypes::{DataType, IntervalMonthDayNano as Interval, TimeUnit};
use datafusion::{
    catalog::TableProvider,
    common::{Column, ScalarValue},
    datasource::ViewTable,
    functions::datetime::expr_fn::date_bin,
    logical_expr::{Expr, cast, ident, lit},
    sql::sqlparser::ast::{self, FunctionArg, FunctionArgExpr, TableFactor},
};

use super::{
    Scope,
    sessions::{SESSION_BOUNDS, marker},
    statement::scan_of,
};
use crate::{
    Error,
    cell::type_name,
    script::{Location, Mistake, Name, Sql},
    stream::StreamTable,
};

const BOUNDS: [&str; 2] = ["window_start", "window_end"];
/// That one event may fall in.
const MAX_HOPS: i64 = 2000;
const DAY_NANOS: i128 = 86_400_000_000_000;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Tumble,
    Hop,
    Session,
}

/// One call after `FROM`.
pub struct Windowing {
    at: Location,
    form: Form,
    time: Option<Name>,
    spans: Vec<ast::Expr>,
}

impl Windowing {
    pub fn is_session(&self) -> bool {
        self.form == Form::Session
    }

    /// If `table` is such a call, it becomes the table that the call reads.
    pub fn take(table: &mut TableFactor) -> Result<Option<Self>, Mistake> {
        let TableFactor::Table { name, args: args @ Some(_), .. } = table else { return Ok(None) };
        let Some(function) = name.0.last().and_then(|it| it.as_ident()) else { return Ok(None) };
        let (at, (form, usage)) = match function.value.to_lowercase().as_str() {
            "tumble" => (function.span.start, (Form::Tumble, "TUMBLE(stream, size)")),
            "hop" => (function.span.start, (Form::Hop, "HOP(stream, size, slide)")),
            "session" => (function.span.start, (Form::Session, "SESSION(stream, gap)")),
            _ => return Ok(None),
        };
        let wrong = || {
            Mistake::new(at, format!("write {usage}; a time column may be named after the stream"))
        };
        let given = args.take().into_iter().flat_map(|it| it.args).map(|it| match it {
            FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Ok(expr),
            _ => Err(wrong()),
        });
        let mut given = given.collect::<Result<Vec<_>, _>>()?.into_iter().peekable();
        *name = match given.next() {
            Some(ast::Expr::Identifier(only)) => vec![only].into(),
            Some(ast::Expr::CompoundIdentifier(parts)) => parts.into(),
            _ => return Err(wrong()),
        };
        let time = match given.next_if(|it| matches!(it, ast::Expr::Identifier(_))) {
            Some(ast::Expr::Identifier(it)) => Some(Name { at: it.span.start, text: it.value }),
            _ => None,
        };
        let spans: Vec<_> = given.collect();
        match spans.len() == 1 + usize::from(form == Form::Hop) {
            true => Ok(Some(Self { at, form, time, spans })),
            false => Err(wrong()),
        }
    }
}

/// A size, a slide or a gap.
#[derive(Clone, Copy)]
enum Span {
    Count(i64),
    Months(i32),
    Nanos(i64),
}

impl Span {
    fn of(value: ScalarValue, time: &DataType) -> Result<Self, String> {
        let interval = DataType::Interval(arrow::datatypes::IntervalUnit::MonthDayNano);
        let span = match (time, value.data_type().is_integer()) {
            (DataType::Timestamp(unit, _), false) => match value.cast_to(&interval) {
                Ok(ScalarValue::IntervalMonthDayNano(Some(Interval {
                    months,
                    days,
                    nanoseconds,
                }))) => {
                    let nanos =
                        i64::try_from(i128::from(days) * DAY_NANOS + i128::from(nanoseconds));
                    match (months, nanos) {
                        (0, Ok(nanos)) if nanos % tick_nanos(*unit) == 0 => Self::Nanos(nanos),
                        (0, Ok(_)) => return Err("that is finer than the time column".into()),
                        (_, Ok(0)) => Self::Months(months),
                        _ => {
                            return Err(
                                "a window is months, or else up to 290 years of days and less"
                                    .into(),
                            );
                        }
                    }
                }
                _ => {
                    return Err(
                        "over a time, a window is an interval, as in INTERVAL '1 minute'".into()
                    );
                }
            },
            (DataType::Timestamp(..), true) => {
                return Err(
                    "over a time, a window is an interval; a count needs a sequence number as TIME"
                        .into(),
                );
            }
            (_, true)
                if let Ok(ScalarValue::Int64(Some(count))) = value.cast_to(&DataType::Int64) =>
            {
                Self::Count(count)
            }
            _ => return Err("over a sequence number, a window is a count".into()),
        };
        if span.number() > 0 { Ok(span) } else { Err("a window is longer than nothing".into()) }
    }

    fn number(self) -> i64 {
        match self {
            Self::Count(number) | Self::Nanos(number) => number,
            Self::Months(months) => months.into(),
        }
    }

    fn times(self, factor: i64) -> ScalarValue {
        match self {
            Self::Count(count) => (count * factor).into(),
            Self::Months(months) => ScalarValue::new_interval_mdn(months * factor as i32, 0, 0),
            Self::Nanos(nanos) => ScalarValue::new_interval_mdn(0, 0, nanos * factor),
        }
    }

    /// The last multiple of it at or before `time`, counted from 0 or from 1970.
    fn floor(self, time: Expr) -> Expr {
        match self {
            Self::Count(count) => time.clone() - (time % lit(count) + lit(count)) % lit(count),
            _ => {
                let epoch = ScalarValue::TimestampNanosecond(Some(0), None);
                date_bin(lit(self.times(1)), time, lit(epoch))
            }
        }
    }
}

pub fn tick_nanos(unit: TimeUnit) -> i64 {
    match unit {
        TimeUnit::Second => 1_000_000_000,
        TimeUnit::Millisecond => 1_000_000,
        TimeUnit::Microsecond => 1_000,
        TimeUnit::Nanosecond => 1,
    }
}

impl Scope<'_> {
    fn time_column(
        &self,
        windowing: &Windowing,
        table: &Arc<dyn TableProvider>,
    ) -> Result<usize, Error> {
        let schema = table.schema();
        let names = || schema.fields().iter().map(|it| it.name().as_str());
        if let Some(name) = &windowing.time {
            return self.column_in(name, names());
        }
        let stream = (&**table as &dyn std::any::Any).downcast_ref::<StreamTable>();
        let is_time = |it: &usize| matches!(schema.field(*it).data_type(), DataType::Timestamp(..));
        let mut times = (0..schema.fields().len()).filter(is_time);
        let named = |name: &str| names().position(|it| it.eq_ignore_ascii_case(name));
        let found = (stream.and_then(|it| Some(it.table.stream()?.time)))
            .or(named(BOUNDS[0]))
            .or(times.next().filter(|_| times.next().is_none()))
            .or(named("time"));
        let advice = "say which column is the time, as in TUMBLE(rows, time, INTERVAL '1 minute')";
        found.ok_or_else(|| self.mistake(windowing.at, advice))
    }

    /// `table` with the bounds of each row's window, in the place of any that it has.
    pub(super) async fn windowed(
        &mut self,
        windowing: Windowing,
        table: Arc<dyn TableProvider>,
    ) -> Result<Arc<dyn TableProvider>, Error> {
        let (schema, at) = (table.schema(), windowing.at);
        let field = schema.field(self.time_column(&windowing, &table)?);
        let data_type = match field.data_type() {
            time @ DataType::Timestamp(..) => time.clone(),
            DataType::Date32 => DataType::Timestamp(TimeUnit::Microsecond, None),
            whole if whole.is_integer() => DataType::Int64,
            other => {
                let (name, kind) = (field.name(), type_name(other));
                return Err(self.mistake(
                    at,
                    format!("`{name}` is a {kind}, and windows need a time or a sequence number"),
                ));
            }
        };
        let mut spans = Vec::new();
        for span in windowing.spans {
            let value = Box::pin(self.constant(Sql::of_value(at, span)?)).await?;
            spans.push(Span::of(value, &data_type).map_err(|cause| self.mistake(at, cause))?);
        }
        let (size, slide) = (spans[0], spans[spans.len() - 1]);
        let names = schema.fields().iter().map(|it| it.name());
        let kept: Vec<_> =
            names.filter(|it| !BOUNDS.contains(&it.to_lowercase().as_str())).map(ident).collect();
        let (mut rows, time) = (scan_of(table)?, cast(ident(field.name()), data_type.clone()));
        let mut start = cast(slide.floor(time.clone()), data_type.clone());
        let end_of = |start: &Expr| cast(start.clone() + lit(size.times(1)), data_type.clone());
        let bounds = match (windowing.form, size, &data_type) {
            (Form::Tumble, ..) => [start.clone(), end_of(&start)],
            (Form::Hop, ..) => {
                let hops = (size.number() - 1) / slide.number() + 1;
                if matches!(size, Span::Months(_)) != matches!(slide, Span::Months(_)) {
                    return Err(
                        self.mistake(at, "a size and its slide are both months, or neither")
                    );
                } else if slide.number() > size.number() {
                    return Err(
                        self.mistake(at, "the slide is longer than the size, which comes first")
                    );
                } else if hops > MAX_HOPS {
                    return Err(self.mistake(
                        at,
                        format!(
                            "each event would be in {hops} windows, and the limit is {MAX_HOPS}"
                        ),
                    ));
                }
                let steps = Vec::from_iter((0..hops).map(|hop| slide.times(hop)));
                let steps = ScalarValue::List(ScalarValue::new_list_nullable(
                    &steps,
                    &steps[0].data_type(),
                ));
                let own = [
                    time.alias("window time"),
                    start.alias("window last"),
                    lit(steps).alias("window step"),
                ];
                start = cast(ident("window last") - ident("window step"), data_type.clone());
                rows = (rows.project(kept.iter().cloned().chain(own))?)
                    .unnest_column(Column::new_unqualified("window step"))?
                    .filter(end_of(&start).gt(ident("window time")))?;
                [start.clone(), end_of(&start)]
            }
            (Form::Session, Span::Months(_), _) => {
                return Err(self.mistake(at, "a gap is not counted in months"));
            }
            (Form::Session, gap, _) => {
                let tick =
                    if let DataType::Timestamp(unit, _) = data_type { tick_nanos(unit) } else { 1 };
                let (gap, [start, end]) = (lit(gap.number() / tick), SESSION_BOUNDS);
                [(start, time.clone()), (end, end_of(&time))]
                    .map(|(name, it)| marker(name, &data_type, vec![it, gap.clone()]))
            }
        };
        let bounds = bounds.into_iter().zip(BOUNDS).map(|(bound, name)| bound.alias(name));
        Ok(Arc::new(ViewTable::new(rows.project(kept.into_iter().chain(bounds))?.build()?, None)))
    }
}
