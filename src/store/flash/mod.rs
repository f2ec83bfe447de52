//! The flash tier's bookkeeping. It does no I/O: it says what to write and read, and is told the result.
//!
//! A value that moves to flash leaves a *stub* in its partition: the item's header and key, with a
//! [`Locator`] for a value. The disk holds nothing but values, end to end, in large *extents*.
//!
//! ```text
//! partition --append--> write buffer --batch--> extent --read--> reply
//!     ^                                           |
//!     +---------- recache, or rewrite ------------+
//! ```

mod buffers;
mod devices;
mod extents;
mod layout;
mod locator;
mod pinned;
mod references;
mod space;
mod stubs;
mod tier;
mod tuning;

pub use buffers::WriteBatch;
pub use devices::HUNG_MICROS;
pub use extents::Victim;
pub use layout::{BLOCK_BYTES, Layout};
pub use locator::Locator;
pub use pinned::Pinned;
pub use space::{FlashRefusal, Purpose};
pub use stubs::Stubs;
pub use tier::Flash;
