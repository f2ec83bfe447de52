//! A shard's connections: their input, their states, and the memory that their transfers hold.

mod acks;
mod backlog;
mod buffers;
mod charge;
mod clients;
mod connection;
mod gate;
mod handle;
mod history;
mod input;
mod migrant;
mod progress;
mod queue;
mod read_size;
mod reader;
mod traffic;
mod transfer;
mod transfers;
mod upload;
mod watching;

pub use clients::Clients;
pub use connection::Reply;
pub use connection::SEGMENT_BYTES_MAX;
pub use gate::Gate;
pub use handle::ConnectionHandle;
pub use migrant::Migrant;
pub use read_size::{BULK_READ_BYTES, WIDE_READ_BYTES};
pub use reader::Work;
pub use watching::Watching;
