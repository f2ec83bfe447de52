//! The settings of the tier that `extstore` commands change while it runs.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::base::flash::{Setting, Settings};

pub struct Tuning([AtomicU32; Setting::COUNT]);

impl Tuning {
    pub fn new(settings: Settings) -> Self {
        Self(settings.0.map(AtomicU32::new))
    }

    #[inline]
    pub fn get(&self, setting: Setting) -> u32 {
        self.0[setting as usize].load(Relaxed)
    }

    pub fn set(&self, setting: Setting, value: u32) {
        self.0[setting as usize].store(value, Relaxed);
    }

    pub fn all(&self) -> Settings {
        Settings(self.0.each_ref().map(|value| value.load(Relaxed)))
    }
}
