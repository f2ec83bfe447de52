//! Chooses how much a connection reads at a time, by what it has lately sent.
//!
//! A value that arrives in one read needs no transfer, and far fewer calls. One that is larger than any read is
//! cheaper to read straight into its pages.

/// For values that take more than one small read. A ring receives so much as cheaply as a little.
pub const WIDE_READ_BYTES: usize = 96 << 10;
/// For larger values, and pipelines of sizeable ones. A ring leaves such a read to a call of its own.
pub const BULK_READ_BYTES: usize = 128 << 10;
/// A pipeline begins with a full buffer of several requests of about this size, and lasts while those come.
const BULK_REQUEST_BYTES_MIN: usize = 512;
const BULK_INPUT_BYTES_MIN: usize = 8 << 10;
/// A few connections with such values would use up what a ring has for wide reads.
const BULK_VALUE_BYTES_MIN: usize = 32 << 10;
/// How many rounds are read in bulk after such a value, since that costs small requests a call.
const BULK_ROUNDS: u8 = 6;

/// What a round has found in its input.
pub struct RoundInput {
    pub input_len: usize,
    pub taken: usize,
    pub requests: usize,
    /// Whether a further request has begun.
    pub has_rest: bool,
    /// The length of the value that is still arriving, or zero.
    pub upload_len: usize,
}

#[derive(Default)]
pub struct ReadSize {
    /// The last value that took more than one read would have fitted in a large one.
    is_wide: bool,
    is_pipelining: bool,
    bulk_rounds: u8,
}

impl ReadSize {
    /// `None` for the usual small reads.
    #[inline]
    pub fn large(&self) -> Option<usize> {
        if self.is_pipelining || self.bulk_rounds > 0 {
            Some(BULK_READ_BYTES)
        } else {
            self.is_wide.then_some(WIDE_READ_BYTES)
        }
    }

    /// False if `note` would change nothing.
    #[inline]
    pub fn needs_note(&self, input_len: usize, has_transfer: bool) -> bool {
        has_transfer || input_len >= BULK_INPUT_BYTES_MIN || self.is_pipelining || self.bulk_rounds > 0
    }

    pub fn note(&mut self, RoundInput { input_len, taken, requests, has_rest, upload_len }: RoundInput) {
        if upload_len > BULK_READ_BYTES {
            *self = Self::default();
            return;
        }
        self.is_wide |= upload_len > 0;
        let has_large_value = upload_len.max(taken / requests.max(1)) >= BULK_VALUE_BYTES_MIN;
        self.bulk_rounds =
            if self.is_wide && has_large_value { BULK_ROUNDS } else { self.bulk_rounds.saturating_sub(1) };
        if self.is_pipelining || input_len >= BULK_INPUT_BYTES_MIN {
            let (begun, is_amid_value) =
                (requests + usize::from(has_rest), self.is_pipelining && requests == 0);
            self.is_pipelining = begun > 1 && taken >= begun * BULK_REQUEST_BYTES_MIN || is_amid_value;
        }
    }
}
