//! What a seed decides before a run starts: the server, the keys and the mix of troubles.

use fastrand::Rng;
use shardcached::base::flash::Settings;
use shardcached::config::Config;
use shardcached::store::PARTITION_BYTES_MIN;

use crate::disk::DiskPlan;

/// Every key starts with one of these.
pub const PREFIXES: [u8; 4] = *b"abcd";

/// Rates are "one in so many", and zero is never. Each run leaves some troubles out, because one
/// trouble can hide another.
#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    pub shards: usize,
    pub connections: usize,
    pub memory_bytes: usize,
    pub item_bytes_max: usize,
    pub evictions: bool,
    pub hot_copies: bool,
    pub always_forward: bool,
    pub requests_per_round: Option<u32>,
    pub defers_sends: bool,
    pub disk: DiskPlan,

    /// The traffic is such that its order across keys can be checked: see `order`.
    pub is_ordered: bool,
    pub keys: u32,
    pub hot_keys: u32,
    pub hot_percent: u32,
    pub change_percent: u32,
    pub hot_change_percent: u32,
    pub small_value_bytes_max: usize,
    pub values_compress: bool,
    pub large_value_rate: u32,
    pub expiry_rate: u32,
    pub wipe_rate: u32,
    pub pipeline_max: usize,

    pub step_micros_max: u64,
    pub time_jump_rate: u32,
    pub shard_stall_rate: u32,
    /// Of stalls in the middle of a turn, by preemption point.
    pub preemption_rate: u32,
    pub client_stall_rate: u32,
    pub narrow_socket_rate: u32,
    pub reset_rate: u32,
    pub resize_rate: u32,
    pub migration_rate: u32,
}

pub trait Dice {
    fn one_in(&mut self, rate: u32) -> bool;
    fn among<T: Copy, const N: usize>(&mut self, choices: [T; N]) -> T;
    /// From one to `max`, with each order of magnitude about as likely as the next.
    fn up_to(&mut self, max: usize) -> usize;
}

impl Dice for Rng {
    fn one_in(&mut self, rate: u32) -> bool {
        rate > 0 && self.u32(..rate) == 0
    }

    fn among<T: Copy, const N: usize>(&mut self, choices: [T; N]) -> T {
        choices[self.usize(..N)]
    }

    fn up_to(&mut self, max: usize) -> usize {
        let halvings = self.u32(..=max.ilog2());
        self.usize(1..=max >> halvings)
    }
}

fn plan_disk(random: &mut Rng) -> DiskPlan {
    let (item_size, item_age) = (random.among([16, 512, 512]), random.among([0, u32::MAX, u32::MAX]));
    DiskPlan {
        devices: random.among([0, 0, 0, 1, 1, 2]),
        extents_each: random.among([8, 16, 128]),
        slot_bytes: random.among([32 << 10, 128 << 10]),
        settings: Settings([item_size, item_age, random.among([0, 2000, 2000]), random.among([30, 80, 95])]),
        error_rate: random.among([0, 0, 50]),
        damage_rate: random.among([0, 0, 10]),
        short_read_rate: random.among([0, 4]),
        stall_rate: random.among([0, 300, 30]),
    }
}

impl Scenario {
    pub fn new(random: &mut Rng) -> Self {
        let shards = random.among([1, 2, 2, 3, 3, 4, 4, 7, 16]);
        // The least that the server accepts, or enough that a miss has no excuse.
        let tiny_bytes = (shards * PARTITION_BYTES_MIN).max(1 << 20);
        let is_tiny = !random.one_in(4);
        let mixed = Self {
            shards,
            connections: random.among([2, 5, 12, 12, 30, 80]),
            memory_bytes: if is_tiny { tiny_bytes } else { 256 << 20 },
            item_bytes_max: random.among([16 << 10, 64 << 10, 64 << 10, 512 << 10]),
            evictions: !random.one_in(8),
            hot_copies: !random.one_in(10),
            always_forward: random.one_in(6),
            is_ordered: false,
            preemption_rate: random.among([0, 1_000, 100, 100, 10]),
            requests_per_round: random.among([None, None, None, Some(1), Some(20)]),
            defers_sends: random.bool(),
            disk: plan_disk(random),
            keys: random.among([40, 2_000, 2_000, 8_000, 8_000]),
            hot_keys: random.among([2, 8, 32]),
            hot_percent: random.among([10, 40, 40, 80]),
            change_percent: random.among([30, 60, 80]),
            hot_change_percent: random.among([1, 4, 30]),
            small_value_bytes_max: random.among([64, 1_200, 4_095, 4_095]),
            values_compress: false,
            large_value_rate: random.among([0, 300, 40, 8]),
            expiry_rate: random.among([0, 20, 3]),
            wipe_rate: random.among([0, 10_000, 10_000, 500]),
            pipeline_max: random.among([1, 8, 32, 32, 400]),
            step_micros_max: random.among([2, 40, 400]),
            time_jump_rate: random.among([0, 5_000, 500]),
            shard_stall_rate: random.among([0, 300, 30]),
            client_stall_rate: random.among([0, 300, 30]),
            narrow_socket_rate: random.among([0, 8, 2]),
            reset_rate: random.among([0, 500, 50]),
            resize_rate: random.among([0, 0, 3_000]),
            migration_rate: random.among([0, 200, 20, 3]),
        };
        match random.u32(..14) {
            // Large values and stalling clients fight over the share of memory for transfers.
            0 => Self {
                connections: mixed.connections.max(30),
                memory_bytes: tiny_bytes,
                item_bytes_max: random.among([64 << 10, 256 << 10]),
                large_value_rate: 4,
                time_jump_rate: 300,
                client_stall_rate: 30,
                narrow_socket_rate: 1,
                ..mixed
            },
            // Writes outrun eviction.
            1 | 2 => Self {
                memory_bytes: tiny_bytes,
                keys: 8_000,
                hot_percent: 10,
                change_percent: 80,
                small_value_bytes_max: 4_095,
                wipe_rate: random.among([0, 10_000]),
                ..mixed
            },
            // A few keys that everybody reads, and that nothing removes.
            3..6 => Self {
                is_ordered: true,
                // RAM has room, so only their age moves values to flash.
                disk: DiskPlan {
                    settings: Settings([16, 0, 2000, 80]),
                    error_rate: 0,
                    damage_rate: 0,
                    ..mixed.disk
                },
                shards: shards.max(2),
                connections: random.among([3, 5, 12]),
                memory_bytes: 256 << 20,
                evictions: true,
                keys: random.among([12, 24, 60]),
                hot_keys: 12,
                hot_change_percent: random.among([4, 15, 40]),
                expiry_rate: 0,
                wipe_rate: 0,
                resize_rate: 0,
                pipeline_max: random.among([4, 8, 32]),
                preemption_rate: random.among([100, 30, 10]),
                ..mixed
            },
            // Values that compress, in partitions that are just large enough for that.
            6..9 => Self {
                shards: shards.min(3),
                memory_bytes: shards.min(3) << 20,
                values_compress: true,
                keys: random.among([2_000, 8_000]),
                hot_percent: 10,
                change_percent: 60,
                small_value_bytes_max: random.among([1_200, 4_095, 4_095]),
                wipe_rate: random.among([0, 10_000]),
                ..mixed
            },
            _ => mixed,
        }
    }

    pub fn config(&self) -> Config {
        let Self { memory_bytes, item_bytes_max, evictions, hot_copies, requests_per_round, .. } = *self;
        Config {
            memory_bytes,
            item_bytes_max,
            evictions,
            hot_copies,
            always_forward: self.always_forward,
            requests_per_round,
            ..Config::default()
        }
    }

    /// As memcached counts it, for an item with no client flags.
    pub fn value_len_max(&self, key: &[u8]) -> usize {
        self.item_bytes_max - 59 - key.len()
    }
}
