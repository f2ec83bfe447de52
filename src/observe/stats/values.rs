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

    pub(super) fn retain(&mut self, is_kept: impl Fn(&str) -> bool) {
        self.0.retain(|(name, _)| is_kept(name));
    }

    pub(super) fn replace(&mut self, name: &str, value: impl Into<Value>) {
        self.0.iter_mut().find(|(own, _)| own == name).expect("the row has that stat").1 = value.into();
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

/// One group. The stats of a row are called `LABEL:NAME`, and come first.
#[derive(Default)]
pub struct Stats {
    /// What stands before each row's label.
    prefix: &'static str,
    rows: Vec<(String, Row)>,
    overall: Row,
}

impl Stats {
    pub(super) fn with_prefix(prefix: &'static str) -> Self {
        Self { prefix, ..Self::default() }
    }

    pub(super) fn add(&mut self, name: impl Into<Name>, value: impl Into<Value>) {
        self.overall.add(name, value);
    }

    pub(super) fn add_row(&mut self, label: impl Display) -> &mut Row {
        &mut self.rows.push_mut((label.to_string(), Row::default())).1
    }

    pub fn overall(&self) -> &Row {
        &self.overall
    }

    pub(super) fn overall_mut(&mut self) -> &mut Row {
        &mut self.overall
    }

    pub fn rows(&self) -> &[(String, Row)] {
        &self.rows
    }

    /// Names and values as clients see them.
    pub fn pairs(&self) -> impl Iterator<Item = (String, String)> {
        let labelled = self.rows.iter().flat_map(move |(label, row)| {
            row.0.iter().map(move |(name, value)| (format!("{}{label}:{name}", self.prefix), value))
        });
        let overall = self.overall.0.iter().map(|(name, value)| (name.to_string(), value));
        labelled.chain(overall).map(|(name, value)| (name, value.to_string()))
    }
}
