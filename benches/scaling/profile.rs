//! The traffic of production cache clusters. The wire benchmark includes this file by path.

use std::str::FromStr;

use anyhow::{Context, Result, bail};

#[derive(Clone, Copy)]
pub struct Profile {
    pub cluster: u32,
    pub key_bytes: usize,
    pub value_bytes: usize,
    pub write_percent: u32,
    pub zipf_exponent: f64,
}

impl Profile {
    pub fn all() -> Vec<Self> {
        let rows = include_str!("profiles.csv").lines().filter(|line| !line.starts_with('#')).skip(1);
        rows.map(|row| Self::from_row(row).expect("a row of profiles.csv")).collect()
    }

    fn from_row(row: &str) -> Result<Self> {
        let [cluster, key, value, writes, zipf] = row.split(',').collect::<Vec<_>>()[..] else {
            bail!("{row:?} does not have five columns");
        };
        Ok(Self {
            cluster: cluster.parse()?,
            key_bytes: key.parse()?,
            value_bytes: value.parse()?,
            write_percent: writes.parse()?,
            zipf_exponent: zipf.parse()?,
        })
    }
}

/// From the number of its cluster.
impl FromStr for Profile {
    type Err = anyhow::Error;

    fn from_str(number: &str) -> Result<Self> {
        let found = Self::all().into_iter().find(|profile| number.parse() == Ok(profile.cluster));
        found.with_context(|| format!("benches/scaling/profiles.csv has no cluster {number:?}"))
    }
}
