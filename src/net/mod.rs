//! Drives one shard: feeds it what its sockets receive, and sends what it answers.
//!
//! With a ring, every stream goes through it, with or without TLS, and it watches the epoll instance that
//! has the rest: listeners, UDP and the wait for a full socket. Without one, epoll has everything.

mod acceptor;
mod by_connection;
mod ciphertext;
mod datagrams;
mod driver;
mod epoll;
mod event_loop;
mod flash_reads;
mod group;
mod inputs;
mod listener;
mod low_water;
mod placement;
mod poller;
mod probe;
mod ring;
mod stream;
mod stream_table;
mod streams;
mod unsent;
mod worker;

pub use driver::{Driver, Waker};
pub use event_loop::Assignment;
pub use group::{Phase, WorkerGroup};
pub use listener::Listener;
pub use worker::Worker;
