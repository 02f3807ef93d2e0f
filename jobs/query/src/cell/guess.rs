//! A column's type and spelling, from a sample of its values.

use arrow::datatypes::{DataType, TimeUnit};
use chrono::Timelike;

use super::{
    Mark, Order, Spelling, UTC,
    doubt::{Doubt, Evidence},
    is_missing, number, time, truth,
};

const MARKS: [Mark; 2] = [Mark::Point, Mark::Comma];
const ORDERS: [Order; 2] = [Order::Day, Order::Month];

/// What all the values so far could be, were they numbers with one mark.
#[derive(Debug, Clone, Copy)]
struct Numbers {
    are_longs: bool,
    are_doubles: bool,
}

/// The same, were they dates in one order.
#[derive(Debug, Clone, Copy, Default)]
struct Moments {
    have_clocks: bool,
    have_nanos: bool,
    have_zones: bool,
    lack_zones: bool,
}

#[derive(Debug, Clone)]
pub struct Guess {
    /// What the script, or the file's separator, says.
    given: Spelling,
    has_values: bool,
    are_truths: bool,
    /// By [`MARKS`] and [`ORDERS`]. `None` once a value has ruled it out.
    numbers: [Option<Numbers>; 2],
    moments: [Option<Moments>; 2],
    /// The same, were they money. That makes no type, but settles a mark.
    amounts: [Option<()>; 2],
    evidence: Evidence,
}

impl Numbers {
    fn with(self, text: &str, mark: Mark) -> Option<Self> {
        let (is_long, is_double) = match number::plain(text, mark) {
            Some(_) if number::is_code(text) => (false, false),
            Some(plain) => {
                let is_whole = !plain.contains(['.', 'e', 'E']);
                let is_long = is_whole && plain.parse::<i64>().is_ok();
                (is_long, (is_long || !is_whole) && number::float(&plain).is_some())
            }
            None => (false, number::not_finite(text).is_some()),
        };
        let (are_longs, are_doubles) = (self.are_longs && is_long, self.are_doubles && is_double);
        (are_longs || are_doubles).then_some(Self { are_longs, are_doubles })
    }
}

impl Moments {
    fn with(self, text: &str, order: Order) -> Option<Self> {
        let moment = time::moment(text, order)?;
        let all = Self {
            have_clocks: self.have_clocks || moment.has_clock,
            have_nanos: self.have_nanos || !moment.at.nanosecond().is_multiple_of(1000),
            have_zones: self.have_zones || moment.has_zone,
            lack_zones: self.lack_zones || !moment.has_zone,
        };
        (!all.have_zones || !all.lack_zones).then_some(all)
    }
}

/// The one of `choices` that is still open, if just one is.
fn sole<T: Copy, U>(choices: [T; 2], open: &[Option<U>; 2]) -> Option<T> {
    (open[0].is_some() != open[1].is_some()).then(|| choices[usize::from(open[1].is_some())])
}

fn unanimous<T: PartialEq>(mut votes: impl Iterator<Item = T>) -> Option<T> {
    votes.next().filter(|first| votes.all(|vote| vote == *first))
}

impl Guess {
    pub fn new(given: Spelling) -> Self {
        let numbers = Some(Numbers { are_longs: true, are_doubles: true });
        Self {
            given,
            has_values: false,
            are_truths: true,
            numbers: MARKS.map(|mark| numbers.filter(|_| given.mark.is_none_or(|it| it == mark))),
            moments: [Some(Moments::default()); 2],
            amounts: MARKS.map(|mark| given.mark.is_none_or(|it| it == mark).then_some(())),
            evidence: Evidence::default(),
        }
    }

    /// For values that their file has marked as text, which are numbers on no account.
    pub fn of_strings(given: Spelling) -> Self {
        Self { are_truths: false, numbers: [None; 2], ..Self::new(given) }
    }

    pub fn see(&mut self, text: &str) {
        let text = text.trim();
        if is_missing(text) {
            return;
        }
        self.has_values = true;
        self.are_truths &= truth(text).is_some();
        for (numbers, mark) in self.numbers.iter_mut().zip(MARKS) {
            *numbers = numbers.and_then(|it| it.with(text, mark));
        }
        for (amounts, mark) in self.amounts.iter_mut().zip(MARKS) {
            let is_amount =
                || number::of_money(text).is_some_and(|it| number::plain(&it, mark).is_some());
            amounts.take_if(|()| number::plain(text, mark).is_none() && !is_amount());
        }
        for (moments, order) in self.moments.iter_mut().zip(ORDERS) {
            *moments = moments.and_then(|it| it.with(text, self.given.order.unwrap_or(order)));
        }
        let is_typed = self.are_truths
            || self.numbers.iter().any(Option::is_some)
            || self.moments.iter().any(Option::is_some);
        self.evidence.see(text, !is_typed);
    }

    pub fn doubt(&self) -> Option<Doubt> {
        self.evidence.doubt()
    }

    /// What a file's columns agree on. It decides for those whose own values do not.
    pub fn habit<'a>(given: Spelling, all: impl Iterator<Item = &'a Self> + Clone) -> Spelling {
        let marks = all.clone().filter_map(|it| sole(MARKS, &it.numbers));
        let orders = all.filter_map(|it| sole(ORDERS, &it.moments));
        Spelling {
            mark: given.mark.or(unanimous(marks)),
            order: given.order.or(unanimous(orders)),
            ..given
        }
    }

    pub fn spelling(&self, habit: Spelling) -> Spelling {
        let (mark, order) = (sole(MARKS, &self.numbers), sole(ORDERS, &self.moments));
        Spelling {
            mark: mark.or(sole(MARKS, &self.amounts)).or(habit.mark),
            order: order.or(habit.order),
            ..habit
        }
    }

    /// [`DataType::Null`] if no value has been seen.
    pub fn data_type(&self, habit: Spelling) -> DataType {
        let mark = self.spelling(habit).mark;
        let open =
            self.numbers.iter().zip(MARKS).filter(|(_, it)| mark.is_none_or(|mark| mark == *it));
        let are_longs = open.filter_map(|(it, _)| Some(it.as_ref()?.are_longs)).min();
        match (are_longs, self.moments[0].or(self.moments[1])) {
            _ if !self.has_values => DataType::Null,
            _ if self.are_truths => DataType::Boolean,
            (Some(true), _) => DataType::Int64,
            (Some(false), _) => DataType::Float64,
            (None, Some(Moments { have_clocks: false, .. })) => DataType::Date32,
            (None, Some(Moments { have_nanos, have_zones, .. })) => DataType::Timestamp(
                if have_nanos { TimeUnit::Nanosecond } else { TimeUnit::Microsecond },
                have_zones.then(|| UTC.into()),
            ),
            (None, None) => DataType::Utf8,
        }
    }
}
