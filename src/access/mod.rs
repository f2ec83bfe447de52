//! Who may use the cache: the accounts, and the files in which people write them down.

mod accounts;
pub mod password_file;

pub use accounts::{Account, Accounts};
