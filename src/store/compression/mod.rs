//! Compresses cold values with dictionaries that are learnt from the cache's own values.
//!
//! ```text
//! partition --copy out--> batch --+--compress--> batch --put back--> partition
//!                                 +--sample--> trainer --> dictionary of that kind of value
//! ```
//!
//! Nothing here runs under a latch but the [`DictionaryTable`] of a partition and its [`Scan`]. The steps that copy
//! values out and put them back are in `views/compression.rs`.

mod batch;
mod codec;
mod compressor;
mod dictionaries;
mod kinds;
mod scan;
mod table;
mod training;

pub use batch::Batch;
pub use codec::{CompressedValue, Expander, VALUE_BYTES_MIN};
pub use compressor::{Compressor, is_needed};
pub use dictionaries::Dictionaries;
pub use kinds::kind_of;
pub use scan::{Scan, ScanStep};
pub use table::{DictionaryTable, PREFIX_BYTES, plain_len};
