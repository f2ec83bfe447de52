//! The groups of `stats`. `docs/stats.md` says what each stat means.

mod flash;
mod groups;
mod mrc;
mod prefixes;
mod server;
mod settings;
mod values;
mod warming;

pub use groups::view;
pub use server::{Process, ServerFacts};
pub use settings::settings;
pub use values::{Row, Stats};
