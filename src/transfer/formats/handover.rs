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

use std::net::SocketAddr;

use super::frame::{self, Field, message};
use super::tenants::TenantEntry;
use crate::config::Protocol;

/// The highest version that this release speaks. It speaks every lower one too, unless it has tenants.
pub const VERSION: u32 = 2;
pub const MAGIC: &str = "shardcached handover";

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
pub const UNSENT_VALUE: u8 = 17;

message!(Hello {
    1 magic: String,
    2 version: u32,
    3 release: String,
});

message!(Offer {
    /// The version that both speak from here on.
    1 version: u32,
    2 release: String,
    /// The clock in which all expiries are given.
    3 clock_micros: u64,
    /// What each descriptor that comes with it is for, such as `tcp:127.0.0.1:11211`.
    4 descriptors: Vec<String>,
    5 pid: u32,
});

message!(Take {
    1 pid: u32,
});

message!(
    /// The cache, as it stands once its server has run the last request.
    Frozen {
        1 items: u64,
        2 last_cas: u64,
        /// When a delayed `flush_all` is due, or `NEVER`.
        3 flush_at: u32,
        4 limit_bytes: usize,
        5 held_bytes: usize,
        /// What the flash files have been sealed with, if there are any. Stubs are good only beside those.
        6 flash_seal: Option<u64>,
        /// What `-m` said, or zero. `cache_memlimit` may have made the limit another.
        7 flag_bytes: usize,
        8 following: Following,
        /// What its items would take more without compression.
        9 saved_bytes: u64,
        10 tenants: Vec<TenantEntry>,
    }
);

/// How far a server has followed its source.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Following {
    /// It has no complete copy of any.
    #[default]
    Nobody,
    /// Clients may have moved to it, so it has items that the source lacks. 0.2.0 does not say, and so means this.
    Ended,
    At(FeedPlace),
}

message!(
    #[derive(Copy, Default)]
    FeedPlace {
        1 source: u64,
        2 ticket: u64,
        3 replies: u64,
        /// For how much longer its copies may be served: `MAX` if the source has gone.
        4 visible_micros: u64,
        /// Clients have written on the follower of late.
        5 is_written: bool,
    }
);

impl Field for Following {
    fn put(&self, bytes: &mut Vec<u8>, tag: u8) {
        match self {
            Self::Ended => {}
            Self::Nobody => frame::put(bytes, tag, &[]),
            Self::At(place) => frame::put(bytes, tag, &place.encode()),
        }
    }

    fn get(fields: &[u8], tag: u8) -> Option<Self> {
        match frame::find(fields, tag) {
            None => Some(Self::Ended),
            Some([]) => Some(Self::Nobody),
            Some(place) => FeedPlace::decode(place).ok().map(Self::At),
        }
    }
}

message!(
    /// As `UNSENT`, for a large value.
    UnsentValue {
        /// The next unused one stands for the `VALUE` pieces that have just come.
        1 number: usize,
        2 offset: usize,
    }
);

message!(
    /// A connection, apart from its socket, its input and its unsent replies.
    ConnectionState {
        /// Its place among the offer's descriptors.
        1 listener: usize,
        2 peer: Option<SocketAddr>,
        3 protocol: Protocol,
        /// As the log shows it, if it has logged in.
        4 user: Option<String>,
        5 skip: Skip,
        /// It closes once its replies are sent.
        7 has_quit: bool,
        /// Unless it is `default`, or there are none.
        8 tenant: Option<String>,
    }
);

impl Field for SocketAddr {
    fn put(&self, bytes: &mut Vec<u8>, tag: u8) {
        self.to_string().put(bytes, tag);
    }

    fn get(fields: &[u8], tag: u8) -> Option<Self> {
        String::get(fields, tag)?.parse().ok()
    }
}

const PROTOCOLS: [Protocol; 3] = [Protocol::Auto, Protocol::Text, Protocol::Binary];

impl Field for Protocol {
    fn put(&self, bytes: &mut Vec<u8>, tag: u8) {
        PROTOCOLS.iter().position(|protocol| protocol == self).put(bytes, tag);
    }

    fn get(fields: &[u8], tag: u8) -> Option<Self> {
        PROTOCOLS.get(usize::get(fields, tag)?).copied()
    }
}

/// What the start of a connection's input is the rest of, if it is not a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Skip {
    /// The value of a refused write, or nothing.
    Bytes(usize),
    /// A refused line. It takes the next tag.
    Line,
}

impl Field for Skip {
    fn put(&self, bytes: &mut Vec<u8>, tag: u8) {
        match self {
            Self::Bytes(count) => count.put(bytes, tag),
            Self::Line => true.put(bytes, tag + 1),
        }
    }

    fn get(fields: &[u8], tag: u8) -> Option<Self> {
        if bool::get(fields, tag + 1)? { Some(Self::Line) } else { usize::get(fields, tag).map(Self::Bytes) }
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
    fn absent_and_unknown_fields_are_no_error_and_cut_or_large_ones_are() {
        let mut bytes = Vec::new();
        frame::put(&mut bytes, 200, b"from a later release");
        let empty = Frozen::decode(&bytes).unwrap();
        assert_eq!((empty.items, empty.flash_seal, empty.following), (0, None, Following::Ended));
        assert!((1..bytes.len()).all(|len| Frozen::decode(&bytes[..len]).is_err()));
        u64::MAX.put(&mut bytes, 3);
        assert!(Frozen::decode(&bytes).is_err());

        let at = Following::At(FeedPlace { source: 2, is_written: true, ..FeedPlace::default() });
        for (flash_seal, following) in [(None, Following::Nobody), (Some(0), at)] {
            let frozen = Frozen { flash_seal, following, ..empty.clone() };
            assert_eq!(Frozen::decode(&frozen.encode()).unwrap(), frozen);
        }
    }
}
