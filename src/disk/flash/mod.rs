//! The files of the flash tier, and the threads that write them and, where rings cannot, read them.

mod device;
mod label;
mod readers;
mod tier;

pub use device::check;
pub use readers::{Finished, Readers};
pub use tier::{FlashFiles, SealRecipient};
