//! Renders replies into memory that the caller provides.

use super::{Dialect, Request, Status, VERSION, binary_reply, meta_reply};
use crate::base::keys;
use crate::base::operation::{Item, Now, Op, Outcome, PAGE_BYTES, Refusal};

/// The room that any one reply needs, apart from the pages of a large value.
pub const REPLY_BYTES_MAX: usize = PAGE_BYTES + 1024;

pub type Room = [u8; REPLY_BYTES_MAX];

pub struct Writer<'a> {
    room: &'a mut Room,
    len: usize,
    body_at: Option<usize>,
}

#[derive(Clone, Copy)]
pub struct Rendered {
    pub len: usize,
    /// Where the pages of the value belong, if the reply has a value.
    pub body_at: Option<usize>,
}

impl<'a> Writer<'a> {
    #[inline(always)]
    fn render(room: &'a mut Room, write: impl FnOnce(&mut Self)) -> Rendered {
        let mut writer = Self { room, len: 0, body_at: None };
        write(&mut writer);
        Rendered { len: writer.len, body_at: writer.body_at }
    }

    #[inline(always)]
    pub fn put(&mut self, bytes: &[u8]) {
        self.room[self.len..][..bytes.len()].copy_from_slice(bytes);
        self.len += bytes.len();
    }

    #[inline(always)]
    pub fn put_key(&mut self, key: &[u8]) {
        // A length known to fit a byte spares the bounds checks of what follows.
        let key = &key[..usize::from(key.len() as u8)];
        keys::copy(&mut self.room[self.len..], key);
        self.len += key.len();
    }

    #[inline(always)]
    pub fn put_number(&mut self, number: u64) {
        let digit = |place: u32| b'0' + (number as u32 / place % 10) as u8;
        match number {
            ..10 => self.put(&[digit(1)]),
            10..100 => self.put(&[digit(10), digit(1)]),
            100..1000 => self.put(&[digit(100), digit(10), digit(1)]),
            _ => self.len += usize::from(write_long_number(&mut self.room[self.len..], number)),
        }
    }

    #[inline(always)]
    pub fn put_value(&mut self, item: &Item) {
        self.body_at = Some(self.len);
        self.put(item.inline);
    }

    #[inline(always)]
    pub fn put_line(&mut self, line: &str) {
        self.put(line.as_bytes());
        self.put(b"\r\n");
    }
}

#[inline(never)]
fn write_long_number(room: &mut [u8], number: u64) -> u8 {
    let mut digits = itoa::Buffer::new();
    let digits = digits.format(number).as_bytes();
    room[..digits.len()].copy_from_slice(digits);
    digits.len() as u8
}

#[inline(always)]
pub fn render(room: &mut Room, request: &Request, outcome: &Outcome, now: Now) -> Rendered {
    Writer::render(
        room,
        #[inline(always)]
        |out| match request.dialect {
            Dialect::Retrieval { with_cas, is_last } => {
                if let Outcome::Found(item) = outcome {
                    put_retrieved(out, request.key, item, with_cas);
                }
                if is_last {
                    out.put(b"END\r\n");
                }
            }
            Dialect::Text { noreply: true } => {}
            Dialect::Text { noreply: false } => match outcome {
                Outcome::Stored { .. } => out.put(b"STORED\r\n"),
                Outcome::Counted { number, .. } => {
                    out.put_number(*number);
                    out.put(b"\r\n");
                }
                _ => out.put_line(classic_line(&request.op, outcome)),
            },
            Dialect::Meta(ref wants) => meta_reply::put(out, request, wants, outcome, now),
            Dialect::Binary { opcode, opaque } => binary_reply::put(out, opcode, opaque, request, outcome),
        },
    )
}

#[inline(always)]
fn put_retrieved(out: &mut Writer, key: &[u8], item: &Item, with_cas: bool) {
    out.put(b"VALUE ");
    out.put_key(key);
    out.put(b" ");
    out.put_number(item.flags.into());
    out.put(b" ");
    out.put_number(item.value_len.into());
    if with_cas {
        out.put(b" ");
        out.put_number(item.cas);
    }
    out.put(b"\r\n");
    out.put_value(item);
    out.put(b"\r\n");
}

pub(super) fn classic_line(op: &Op, outcome: &Outcome) -> &'static str {
    match outcome {
        Outcome::Found(_) => "TOUCHED",
        Outcome::Missing => "NOT_FOUND",
        Outcome::Stored { .. } | Outcome::Counted { .. } => "STORED",
        Outcome::NotStored => "NOT_STORED",
        Outcome::Exists => "EXISTS",
        Outcome::Deleted => "DELETED",
        Outcome::NotANumber => "CLIENT_ERROR cannot increment or decrement non-numeric value",
        Outcome::Refused(Refusal::TooLarge) => "SERVER_ERROR object too large for cache",
        Outcome::Refused(_) if matches!(op, Op::Count(_) | Op::Delete(_)) => "SERVER_ERROR out of memory",
        Outcome::Refused(_) => "SERVER_ERROR out of memory storing object",
    }
}

/// A reply that needs no item: a line for the text protocols, a status and a body for binary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Answer {
    line: &'static str,
    status: Status,
    body: &'static str,
}

impl Answer {
    pub const OK: Self = Self::line("OK");
    pub const VERSION: Self = Self::line("VERSION 1.6.45").with_body(VERSION);

    pub const fn line(line: &'static str) -> Self {
        Self { line, status: Status::Success, body: "" }
    }

    pub const fn status(status: Status) -> Self {
        Self::line("ERROR").with_status(status)
    }

    pub const fn with_status(self, status: Status) -> Self {
        Self { status, body: status.message(), ..self }
    }

    pub const fn with_body(self, body: &'static str) -> Self {
        Self { body, ..self }
    }

    pub fn render(&self, room: &mut Room, dialect: &Dialect) -> Rendered {
        Writer::render(room, |out| match *dialect {
            Dialect::Text { noreply: true } => {}
            Dialect::Binary { opcode, opaque } => {
                binary_reply::put_status(out, opcode, opaque, self.status, self.body)
            }
            _ => out.put_line(self.line),
        })
    }
}

/// Neither a name nor a value may hold a line end, nor a name a space.
pub fn stats(dialect: &Dialect, stats: impl IntoIterator<Item = (String, String)>) -> Vec<u8> {
    let mut out = Vec::new();
    if let Dialect::Binary { opcode, opaque } = *dialect {
        for (name, value) in stats.into_iter().chain([Default::default()]) {
            let header =
                binary_reply::Header { key_len: name.len(), value_len: value.len(), ..Default::default() };
            out.extend(
                [&header.bytes(opcode, opaque), name.as_bytes(), value.as_bytes()].into_iter().flatten(),
            );
        }
    } else {
        for (name, value) in stats {
            out.extend([b"STAT ", name.as_bytes(), b" ", value.as_bytes(), b"\r\n"].into_iter().flatten());
        }
        out.extend(b"END\r\n");
    }
    out
}

/// A key as `mgdump` lists it: a command that fetches it.
pub fn put_fetch_command(out: &mut Vec<u8>, key: &[u8]) {
    use base64::Engine;
    out.extend(b"mg ");
    if key.iter().all(u8::is_ascii_graphic) {
        out.extend(key);
    } else {
        out.extend(super::meta::BASE64.encode(key).bytes().chain(*b" b"));
    }
    out.extend(b"\r\n");
}
