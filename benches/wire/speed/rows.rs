//! The workloads that the speed benchmark compares.

use clap::ValueEnum;

use crate::load::Load;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Row {
    /// One request in flight.
    Single,
    /// 16 requests in flight.
    Pipeline,
    /// Gets of 32 keys.
    Multiget,
    /// 16 sets in flight.
    Sets,
    /// One connection with one request in flight.
    Lone,
    /// Four such connections.
    Few,
    /// One connection with gets of 32 keys.
    LoneMultiget,
    /// One connection with 16 sets in flight.
    LoneSets,
    /// 4 KiB values, 8 in flight.
    Medium,
    /// 32 KiB values.
    Large,
    /// 150 kB values, with half writes.
    LargeWrites,
    /// Gets of 500 kB values.
    HugeGets,
    /// Sets of 500 kB values over existing keys.
    HugeSets,
    /// An open loop at 30% and 70% of the rival's peak rate, in a full cache.
    Paced,
    /// Zipf 1.2 with 1% writes.
    Zipf,
    /// The same from one connection.
    LoneZipf,
    /// The same from four.
    FewZipf,
    /// Connect, get, close.
    Connect,
    /// The meta protocol against classic text.
    Meta,
    /// The binary protocol against classic text.
    Binary,
    /// The growth in cost with 10 times the keys.
    Keys,
    /// The growth in cost with 5,000 connections.
    Connections,
    /// The epoll driver against io_uring.
    Epoll,
    /// CPU use with no requests.
    Idle,
}

pub struct Workload {
    pub row: Row,
    pub description: &'static str,
    pub load: Load,
}

pub const SINGLE: Workload =
    Workload { row: Row::Single, description: "1 request in flight", load: Load::STANDARD };

pub const PIPELINE: Workload = Workload {
    row: Row::Pipeline,
    description: "16 in flight",
    load: Load { in_flight: 16, ..Load::STANDARD },
};

const SKEWED: Load = Load { zipf_exponent: Some(1.2), set_percent: 1, ..Load::STANDARD };
const HUGE: Load = Load { connections: 8, value_bytes: 500_000, keys: 500, ..Load::STANDARD };

/// The rows that set one server against the other. Those with larger values overwrite keys that the
/// others read, so they come last.
pub const HEAD_TO_HEAD: [Workload; 17] = [
    Workload { row: Row::Lone, description: "1 connection", load: Load { connections: 1, ..Load::STANDARD } },
    Workload { row: Row::Few, description: "4 connections", load: Load { connections: 4, ..Load::STANDARD } },
    Workload {
        row: Row::LoneMultiget,
        description: "1 connection, get of 32 keys",
        load: Load { connections: 1, keys_per_get: 32, ..Load::STANDARD },
    },
    Workload {
        row: Row::LoneSets,
        description: "1 connection, 16 sets in flight",
        load: Load { connections: 1, in_flight: 16, set_percent: 100, ..Load::STANDARD },
    },
    SINGLE,
    PIPELINE,
    Workload {
        row: Row::Multiget,
        description: "get of 32 keys",
        load: Load { keys_per_get: 32, ..Load::STANDARD },
    },
    Workload {
        row: Row::Sets,
        description: "16 sets in flight",
        load: Load { in_flight: 16, set_percent: 100, ..Load::STANDARD },
    },
    Workload {
        row: Row::LoneZipf,
        description: "Zipf 1.2, 1% writes, 1 connection",
        load: Load { connections: 1, ..SKEWED },
    },
    Workload {
        row: Row::FewZipf,
        description: "Zipf 1.2, 1% writes, 4 connections",
        load: Load { connections: 4, ..SKEWED },
    },
    Workload { row: Row::Zipf, description: "Zipf 1.2, 1% writes, 1 in flight", load: SKEWED },
    Workload { row: Row::Connect, description: "Connect, get, close", load: Load::STANDARD },
    Workload {
        row: Row::Medium,
        description: "4 KiB values (50,000 keys), 8 in flight",
        load: Load { value_bytes: 4 << 10, keys: 50_000, in_flight: 8, ..Load::STANDARD },
    },
    Workload {
        row: Row::Large,
        description: "32 KiB values (10,000 keys), 1 in flight",
        load: Load { value_bytes: 32 << 10, keys: 10_000, ..Load::STANDARD },
    },
    Workload {
        row: Row::LargeWrites,
        description: "150 kB values (2,000 keys), half writes",
        load: Load { value_bytes: 150_000, keys: 2_000, set_percent: 50, ..Load::STANDARD },
    },
    Workload {
        row: Row::HugeGets,
        description: "500 kB gets (500 keys), 8 connections",
        load: Load { set_percent: 0, ..HUGE },
    },
    Workload {
        row: Row::HugeSets,
        description: "500 kB sets over those keys, 8 connections",
        load: Load { set_percent: 100, ..HUGE },
    },
];

impl Row {
    /// The shard counts to measure at, unless the command line names some.
    pub fn shard_counts(self) -> &'static [usize] {
        match self {
            Self::Single | Self::Pipeline | Self::Multiget | Self::Sets | Self::Lone => &[1, 2, 16],
            Self::Few | Self::LoneMultiget | Self::LoneSets => &[2, 16],
            Self::Paced => &[1, 2, 16],
            Self::Zipf | Self::FewZipf | Self::LoneZipf => &[2, 16],
            Self::Connect => &[1, 2],
            Self::Idle => &[2],
            Self::Medium | Self::Large | Self::LargeWrites | Self::HugeGets | Self::HugeSets => &[1],
            Self::Meta | Self::Binary => &[1],
            Self::Keys | Self::Connections | Self::Epoll => &[1],
        }
    }
}
