//! `--warm-from`: a thread that fills the cache from another server. `docs/peer-fill.md` describes it.

mod dump;
mod feed;
mod fill;
mod sink;
mod source;

pub use fill::Fill;
pub use source::Source;
