//! Bytes to commands and outcomes to bytes, for the text, meta and binary protocols.
//!
//! No I/O and no store. Commands borrow from the input, which may end at any byte.

mod admin;
mod answer;
mod command;
mod dialect;
mod packet;
mod parse;
pub mod reply;
mod request;
pub mod udp;
mod watch;

pub use admin::{Admin, ClientName, DumpFormat, Group};
pub use answer::{Answer, VERSION};
pub use command::Command;
pub use dialect::{Dialect, decode_key};
pub use packet::Status;
pub use parse::{Clearance, Parser};
pub use request::{Form, Options, Request};
pub use watch::{Topic, Topics, Watch};
