//! `watch`: lines about what the server does, from the thread that does it to a watcher's connection.

pub mod lines;
mod publisher;
mod watcher;

pub use publisher::{Audience, Publisher};
pub use watcher::{Watcher, Watchers};
