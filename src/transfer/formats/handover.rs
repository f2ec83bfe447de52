//! The messages between a server and its successor. `docs/formats.md` specifies them.
//!
//! ```text
//! successor                      predecessor
//!     HELLO              ->
//!                        <-      OFFER, with the listeners; or REFUSAL
//!     TAKE               ->      stops serving
//!                        <-      FROZEN, then CONNECTION for each client
//!     WANTED             ->
//!                        <-      ITEMS and LARGE_ITEM, with MOVED after those that were wanted
//!                        <-      END
//!     END                ->      exits
//! ```

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use super::frame::{Fields, malformed, put, put_number};
use crate::config::Protocol;

/// The highest version that this release speaks. It speaks every lower one too.
pub const VERSION: u32 = 1;
const MAGIC: &[u8] = b"shardcached handover";

pub const HELLO: u8 = 1;
pub const OFFER: u8 = 2;
/// The reason, as text.
pub const REFUSAL: u8 = 3;
pub const TAKE: u8 = 4;
pub const FROZEN: u8 = 5;
/// A piece of the input that the next `CONNECTION` has sent, and that has not run.
pub const INPUT: u8 = 6;
/// A piece of the replies that it has not been sent.
pub const UNSENT: u8 = 7;
pub const CONNECTION: u8 = 8;
/// A token of eight bytes, and keys that each follow a byte with their length.
pub const WANTED: u8 = 9;
/// Records.
pub const ITEMS: u8 = 10;
/// One record, which may be too large to buffer.
pub const LARGE_ITEM: u8 = 11;
/// The token of a `WANTED` whose items have all been sent.
pub const MOVED: u8 = 12;
/// Eight bytes: the memory that the predecessor's items still take.
pub const HELD: u8 = 13;
/// From the predecessor, that it has no more items. From the successor, that it wants none.
pub const END: u8 = 14;
/// No `CONNECTION` follows.
pub const ALL_CONNECTIONS: u8 = 15;
/// A piece of a large value that unsent replies share: a multiple of 4,096 bytes.
pub const VALUE: u8 = 16;
/// As `UNSENT`, with fields: the number of such a value and the offset from which it is unsent. The next
/// unused number stands for the pieces that have just come.
pub const UNSENT_VALUE: u8 = 17;

#[derive(Debug, PartialEq, Eq)]
pub struct Hello {
    pub version: u32,
    pub release: String,
}

impl Hello {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        put(&mut bytes, 1, MAGIC);
        put_number(&mut bytes, 2, self.version);
        put(&mut bytes, 3, self.release.as_bytes());
        bytes
    }

    pub fn decode(payload: &[u8]) -> io::Result<Self> {
        let fields = Fields::decode(payload)?;
        if fields.bytes(1) != Some(MAGIC) {
            return Err(malformed("greeting"));
        }
        Ok(Self { version: fields.number(2)?, release: fields.text(3).unwrap_or_default() })
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Offer {
    /// The version that both speak from here on.
    pub version: u32,
    pub release: String,
    pub pid: u32,
    /// The clock in which all expiries are given.
    pub clock: Duration,
    /// What each descriptor that comes with it is for, such as `tcp:127.0.0.1:11211`.
    pub descriptors: Vec<String>,
}

impl Offer {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        put_number(&mut bytes, 1, self.version);
        put(&mut bytes, 2, self.release.as_bytes());
        put_number(&mut bytes, 3, self.clock.as_micros() as u64);
        self.descriptors.iter().for_each(|name| put(&mut bytes, 4, name.as_bytes()));
        put_number(&mut bytes, 5, self.pid);
        bytes
    }

    pub fn decode(payload: &[u8]) -> io::Result<Self> {
        let fields = Fields::decode(payload)?;
        Ok(Self {
            version: fields.number(1)?,
            release: fields.text(2).unwrap_or_default(),
            pid: fields.number(5)?,
            clock: Duration::from_micros(fields.number(3)?),
            descriptors: fields.all(4).map(|name| String::from_utf8_lossy(name).into_owned()).collect(),
        })
    }
}

pub struct Take {
    pub pid: u32,
}

impl Take {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        put_number(&mut bytes, 1, self.pid);
        bytes
    }

    pub fn decode(payload: &[u8]) -> io::Result<Self> {
        Ok(Self { pid: Fields::decode(payload)?.number(1)? })
    }
}

/// The cache, as it stands once the predecessor has run its last request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Frozen {
    pub items: u64,
    pub last_cas: u64,
    /// When a delayed `flush_all` is due, or `NEVER`.
    pub flush_at: u32,
    pub limit_bytes: usize,
    pub held_bytes: usize,
    /// What the flash files have been sealed with, if there are any.
    pub flash_seal: Option<u64>,
    /// What `-m` said, or zero. `cache_memlimit` may have made the limit another.
    pub flag_bytes: usize,
    pub following: Following,
}

/// How far a server has followed its source.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Following {
    /// It has no complete copy of any.
    #[default]
    Nobody,
    /// The same, and clients have written on it of late.
    Written,
    /// Clients have moved to it, so it has items that the source lacks.
    Ended,
    At {
        source: u64,
        ticket: u64,
        replies: u64,
        /// For how much longer its copies may be served: `MAX` if the source has gone.
        visible_micros: u64,
        /// Clients have written on it of late.
        is_written: bool,
    },
}

impl Frozen {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        put_number(&mut bytes, 1, self.items);
        put_number(&mut bytes, 2, self.last_cas);
        put_number(&mut bytes, 3, self.flush_at);
        put_number(&mut bytes, 4, self.limit_bytes as u64);
        put_number(&mut bytes, 5, self.held_bytes as u64);
        self.flash_seal.inspect(|&seal| put_number(&mut bytes, 6, seal));
        put_number(&mut bytes, 7, self.flag_bytes as u64);
        match self.following {
            Following::Nobody => {}
            Following::Written | Following::Ended => put(&mut bytes, 8, &[]),
            Following::At { source, ticket, replies, visible_micros, is_written } => {
                let numbers = [source, ticket, replies, visible_micros, is_written.into()];
                (9..).zip(numbers).for_each(|(tag, number)| put_number(&mut bytes, tag, number));
            }
        }
        bytes
    }

    pub fn decode(payload: &[u8]) -> io::Result<Self> {
        let fields = Fields::decode(payload)?;
        Ok(Self {
            items: fields.number(1)?,
            last_cas: fields.number(2)?,
            flush_at: fields.number(3)?,
            limit_bytes: fields.number(4)?,
            held_bytes: fields.number(5)?,
            flash_seal: fields.bytes(6).map(|_| fields.number(6)).transpose()?,
            flag_bytes: fields.number(7)?,
            // 0.2.0 does not say whether clients have moved to it, and its own successor would not copy again.
            following: match (fields.bytes(8).is_some() || fields.bytes(7).is_none(), fields.number(9)?) {
                (true, _) => Following::Ended,
                (false, 0) => Following::Nobody,
                (false, source) => Following::At {
                    source,
                    ticket: fields.number(10)?,
                    replies: fields.number(11)?,
                    visible_micros: fields.number(12)?,
                    is_written: fields.number::<u64>(13)? != 0,
                },
            },
        })
    }
}

/// What the start of a connection's input is the rest of, if it is not a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Skip {
    /// The value of a refused write, or nothing.
    Bytes(usize),
    /// A refused line.
    Line,
}

/// A connection, apart from its socket, its input and its unsent replies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConnectionState {
    /// Its place among the offer's descriptors.
    pub listener: usize,
    pub peer: Option<SocketAddr>,
    pub protocol: Protocol,
    /// As the log shows it, if it has logged in.
    pub user: Option<String>,
    pub skip: Skip,
    /// It closes once its replies are sent.
    pub has_quit: bool,
}

const PROTOCOLS: [Protocol; 3] = [Protocol::Auto, Protocol::Text, Protocol::Binary];

impl ConnectionState {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        put_number(&mut bytes, 1, self.listener as u64);
        self.peer.inspect(|peer| put(&mut bytes, 2, peer.to_string().as_bytes()));
        let protocol = PROTOCOLS.iter().position(|&protocol| protocol == self.protocol);
        put_number(&mut bytes, 3, protocol.expect("all are listed") as u64);
        self.user.as_ref().inspect(|user| put(&mut bytes, 4, user.as_bytes()));
        match self.skip {
            Skip::Bytes(count) => put_number(&mut bytes, 5, count as u64),
            Skip::Line => put(&mut bytes, 6, &[]),
        }
        if self.has_quit {
            put(&mut bytes, 7, &[]);
        }
        bytes
    }

    pub fn decode(payload: &[u8]) -> io::Result<Self> {
        let fields = Fields::decode(payload)?;
        Ok(Self {
            listener: fields.number(1)?,
            peer: fields.text(2).and_then(|peer| peer.parse().ok()),
            protocol: *PROTOCOLS.get(fields.number::<usize>(3)?).ok_or_else(|| malformed("connection"))?,
            user: fields.text(4),
            skip: if fields.bytes(6).is_some() { Skip::Line } else { Skip::Bytes(fields.number(5)?) },
            has_quit: fields.bytes(7).is_some(),
        })
    }
}

/// Appends a key to a list of them.
pub fn put_key(keys: &mut Vec<u8>, key: &[u8]) {
    keys.push(key.len() as u8);
    keys.extend_from_slice(key);
}

pub fn keys(mut list: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let len = usize::from(*list.split_off_first()?);
        list.split_off(..len)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_frozen_cache_lacks_is_read_back_as_absent() {
        let at = Following::At { source: 2, ticket: 3, replies: 4, visible_micros: 5, is_written: true };
        for (flash_seal, following) in [(None, Following::Nobody), (Some(0), Following::Ended), (Some(7), at)]
        {
            let frozen = Frozen { flash_seal, following, ..Frozen::default() };
            assert_eq!(Frozen::decode(&frozen.encode()).unwrap(), frozen);
        }
    }
}
