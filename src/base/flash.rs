//! What the flash tier is told, and what it tells of itself.

/// An option that can also be changed while the server runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setting {
    /// Shorter values stay in RAM.
    ItemSize,
    /// After this many idle seconds a value moves to flash even if RAM has room.
    ItemAge,
    /// With 0 no value comes back to RAM, and with 1 each does when it is read.
    RecacheRate,
    /// An extent is compacted only if at most this much of it is live.
    LivePercentMax,
}

impl Setting {
    pub const COUNT: usize = 4;

    /// Takes the name and the value as they follow `ext_` or `extstore`.
    pub fn parse(name: &str, value: &str) -> Option<(Self, u32)> {
        let percent = || value.parse().ok().map(|share: f64| (share.clamp(0.0, 0.95) * 100.0).round() as u32);
        match name {
            "item_size" => Some((Self::ItemSize, value.parse().ok()?)),
            "item_age" => Some((Self::ItemAge, value.parse().ok()?)),
            "recache_rate" => Some((Self::RecacheRate, value.parse().ok()?)),
            "max_frag" => Some((Self::LivePercentMax, percent()?)),
            _ => None,
        }
    }
}

/// By [`Setting`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings(pub [u32; Setting::COUNT]);

impl Default for Settings {
    fn default() -> Self {
        Self([512, u32::MAX, 2000, 80])
    }
}

#[derive(Clone, Copy, Debug)]
pub struct ExtentStatus {
    /// Zero while it is free, and otherwise higher than that of every extent opened before it.
    pub sequence: u64,
    pub live_bytes: u64,
    pub value_bytes: u64,
}

impl ExtentStatus {
    pub fn garbage_bytes(&self) -> u64 {
        self.value_bytes.saturating_sub(self.live_bytes)
    }
}

#[derive(Clone, Debug)]
pub struct FlashStatus {
    pub settings: Settings,
    pub extent_bytes: u64,
    pub extents: Vec<ExtentStatus>,
    pub extents_opened: u64,
    pub extents_evicted: u64,
    pub extents_freed: u64,
    pub buffer_bytes: u64,
    pub queued_batches: u64,
    /// With the padding of each batch.
    pub device_bytes_written: u64,
    pub write_errors: u64,
    pub failed_devices: u64,
}
