//! A shard's connections: their input, their states, and the memory that their transfers hold.

mod clients;
mod connection;
mod hold;
mod input;
mod pace;
mod reader;
mod traffic;
mod transfer;
mod transfers;
mod upload;

pub use clients::Clients;
pub use connection::{BULK_READ_BYTES, Endpoint, Reply};
pub use reader::Work;
