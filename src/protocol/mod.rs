//! Bytes to commands and outcomes to bytes, for the text, meta and binary protocols.
//!
//! No I/O and no store. Commands borrow from the input, which may end at any byte.

mod admin;
mod binary;
mod binary_reply;
mod meta;
mod meta_reply;
mod plain;
pub mod reply;
mod text;
pub mod udp;
mod words;

pub use admin::{Admin, DumpFormat, Group};
pub use binary_reply::Status;
pub use meta::decode_key;
pub use plain::{Form, Plain};
pub use reply::Answer;

use crate::base::operation::{Op, SizeLimit};
use crate::config::Protocol;

/// The protocol level. Clients parse it, so it is memcached's and has no suffix.
pub const VERSION: &str = "1.6.45";

/// The longest line of keys to retrieve.
pub const KEY_LINE_BYTES_MAX: usize = 4 << 20;
/// The longest of any other kind. memcached takes more only if it happens to arrive in one read.
pub const LINE_BYTES_MAX: usize = 2 << 10;
/// A line of keys beyond this is a large transfer, which waits for its share of memory.
const LONG_LINE_BYTES: usize = 16 << 10;

/// An operation on one key.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    pub op: Op,
    pub dialect: Dialect,
    pub key: &'a [u8],
    /// The inline part of the value to write.
    pub value: &'a [u8],
    /// A meta command's `O` token.
    pub opaque: &'a [u8],
}

/// How a request wants to be answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// One key of a `get`, `gets`, `gat` or `gats`.
    Retrieval {
        with_cas: bool,
        is_last: bool,
    },
    Text {
        noreply: bool,
    },
    Meta(meta::Wants),
    Binary {
        opcode: u8,
        opaque: u32,
    },
}

impl Dialect {
    const TEXT: Self = Self::Text { noreply: false };

    pub fn is_binary(&self) -> bool {
        matches!(self, Self::Binary { .. })
    }

    /// Whether the key is still in base64, and must go through [`decode_key`].
    #[inline]
    pub fn has_encoded_key(&self) -> bool {
        matches!(self, Self::Meta(wants) if wants.base64)
    }

    /// What follows a value.
    pub fn terminator(&self) -> &'static [u8] {
        if self.is_binary() { b"" } else { b"\r\n" }
    }

    pub fn bad_terminator(&self) -> (Answer, Self) {
        let dialect = if matches!(self, Self::Meta(_)) { Self::TEXT } else { *self };
        (Answer::line("CLIENT_ERROR bad data chunk"), dialect)
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Command<'a> {
    Keyed(Request<'a>),
    /// A write whose value is a page or more. The caller collects that many bytes, and a terminator.
    Upload(Request<'a>, usize),
    Answer(Answer, Dialect),
    /// Parsing one changes no state, so a caller that is not ready can parse it again later.
    Admin(Admin<'a>, Dialect),
    /// The input was the data of a refused write.
    Skipped,
    Close(Option<(Answer, Dialect)>),
}

/// A command and the number of bytes it took, or `None` until more input arrives.
pub type Parsed<'a> = Option<(Command<'a>, usize)>;

/// The protocol state of one connection.
#[derive(Clone, Copy)]
pub struct Parser {
    state: State,
    protocol: Protocol,
    size_limit: SizeLimit,
    /// Only logging in is allowed.
    locked: bool,
}

#[derive(Clone, Copy)]
enum State {
    /// The start of a command, of which `searched` bytes are known to hold no line end.
    Command {
        searched: usize,
    },
    /// Within a line of keys, all of which is in the input.
    Keys(text::Keys),
    Skip(usize),
}

impl State {
    const START: Self = Self::Command { searched: 0 };
}

impl Parser {
    pub fn new(protocol: Protocol, size_limit: SizeLimit, locked: bool) -> Self {
        Self { state: State::START, protocol, size_limit, locked }
    }

    pub fn unlock(&mut self) {
        self.locked = false;
    }

    pub fn skip(&mut self, bytes: usize) {
        self.state = if bytes == 0 { State::START } else { State::Skip(bytes) };
    }

    /// Whether the input so far ends within a line of keys that is a large transfer.
    pub fn is_in_long_line(&self) -> bool {
        matches!(self.state, State::Command { searched } if searched > LONG_LINE_BYTES)
    }

    pub fn is_between_keys(&self) -> bool {
        matches!(self.state, State::Keys(_))
    }

    /// `input` must start with all that earlier calls did not take.
    #[inline]
    pub fn parse<'a>(&mut self, input: &'a [u8]) -> Parsed<'a> {
        let first = *input.first()?;
        match self.state {
            State::Keys(keys) => Some(self.next_key(keys, input)),
            State::Command { searched } => {
                if self.protocol == Protocol::Auto {
                    self.protocol =
                        if first == binary::REQUEST_MAGIC { Protocol::Binary } else { Protocol::Text };
                }
                if self.protocol == Protocol::Binary {
                    self.parse_binary(input)
                } else {
                    self.parse_text(input, searched)
                }
            }
            State::Skip(bytes) => {
                let taken = bytes.min(input.len());
                self.skip(bytes - taken);
                Some((Command::Skipped, taken))
            }
        }
    }
}
