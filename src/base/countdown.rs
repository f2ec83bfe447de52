//! Picks one event in so many, for the price of a decrement.

#[derive(Clone)]
pub struct Countdown {
    left: u64,
    /// The mean gap is two to this power.
    rarity: u8,
    /// Random gaps keep a periodic load from hiding a part of itself.
    random: fastrand::Rng,
}

impl Countdown {
    /// The rarity at which nothing is picked in a server's life.
    pub const NEVER: u8 = 62;

    pub fn new(rarity: u8, seed: u64) -> Self {
        let mut countdown = Self { left: 0, rarity, random: fastrand::Rng::with_seed(seed) };
        countdown.restart();
        countdown
    }

    /// Counts an event. After a `true`, `restart` must come next.
    #[inline(always)]
    pub fn is_due(&mut self) -> bool {
        self.left -= 1;
        self.left == 0
    }

    /// Returns the rarity with which the event was picked.
    pub fn restart(&mut self) -> u8 {
        self.left = if self.rarity == 0 { 1 } else { self.random.u64(1..2 << self.rarity) };
        self.rarity
    }

    pub fn set_rarity(&mut self, rarity: u8) {
        if self.rarity != rarity {
            self.rarity = rarity;
            self.restart();
        }
    }
}
