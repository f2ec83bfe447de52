//! Stats as typed values, which the protocols show as text and the metrics read as numbers.

use std::borrow::Cow;
use std::fmt::{self, Display};
use std::time::Duration;

type Name = Cow<'static, str>;

pub enum Value {
    Count(u64),
    Time(Duration),
    PerSecond(f64),
    Ratio(f64),
    Text(String),
}

macro_rules! counts_from {
    ($($number:ty),*) => {$(
        impl From<$number> for Value {
            fn from(count: $number) -> Self {
                Self::Count(count as u64)
            }
        }
    )*};
}
counts_from!(u8, u16, u32, u64, usize);

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl Display for Value {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Count(count) => write!(formatter, "{count}"),
            Self::Time(time) => write!(formatter, "{}.{:06}", time.as_secs(), time.subsec_micros()),
            Self::PerSecond(rate) => write!(formatter, "{rate:.1}"),
            Self::Ratio(ratio) => write!(formatter, "{ratio:.3}"),
            Self::Text(text) => formatter.write_str(text),
        }
    }
}

/// The stats of one thing: a size class, a shard, a connection, or the whole server.
#[derive(Default)]
pub struct Row(Vec<(Name, Value)>);

impl Row {
    pub(super) fn add(&mut self, name: impl Into<Name>, value: impl Into<Value>) {
        self.0.push((name.into(), value.into()));
    }

    /// Times are in seconds. `None` if there is no such stat, or it is text.
    pub fn number(&self, name: &str) -> Option<f64> {
        match self.0.iter().find(|(own, _)| own == name)?.1 {
            Value::Count(count) => Some(count as f64),
            Value::Time(time) => Some(time.as_secs_f64()),
            Value::PerSecond(number) | Value::Ratio(number) => Some(number),
            Value::Text(_) => None,
        }
    }
}

/// One group. The stats of a numbered row are called `NUMBER:NAME`, and come first.
#[derive(Default)]
pub struct Stats {
    /// What stands before each row's number.
    prefix: &'static str,
    rows: Vec<(usize, Row)>,
    overall: Row,
}

impl Stats {
    pub(super) fn with_prefix(prefix: &'static str) -> Self {
        Self { prefix, ..Self::default() }
    }

    pub(super) fn add(&mut self, name: impl Into<Name>, value: impl Into<Value>) {
        self.overall.add(name, value);
    }

    pub(super) fn add_row(&mut self, number: usize) -> &mut Row {
        &mut self.rows.push_mut((number, Row::default())).1
    }

    pub fn overall(&self) -> &Row {
        &self.overall
    }

    pub fn rows(&self) -> &[(usize, Row)] {
        &self.rows
    }

    /// Names and values as clients see them.
    pub fn pairs(&self) -> impl Iterator<Item = (String, String)> {
        let numbered = self.rows.iter().flat_map(move |(number, row)| {
            row.0.iter().map(move |(name, value)| (format!("{}{number}:{name}", self.prefix), value))
        });
        let overall = self.overall.0.iter().map(|(name, value)| (name.to_string(), value));
        numbered.chain(overall).map(|(name, value)| (name, value.to_string()))
    }
}
