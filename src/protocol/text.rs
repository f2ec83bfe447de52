//! Lines, and the classic commands.

use super::words::{self, Words, number};
use super::{
    Admin, Answer, Command, Dialect, KEY_LINE_BYTES_MAX, LINE_BYTES_MAX, Parsed, Parser, Request, State,
};
use super::{admin, meta};
use crate::base::operation::{Count, Delete, KEY_BYTES_MAX, Mode, Op, PAGE_BYTES, Refusal, Ttl, Write};

pub const BAD_FORMAT: &str = "CLIENT_ERROR bad command line format";
pub const BAD_TTL: &str = "CLIENT_ERROR invalid exptime argument";

#[derive(Clone, Copy)]
pub struct Keys {
    pub touch: Option<Ttl>,
    pub with_cas: bool,
    /// Up to the end of the last key, and from there to the start of the next command.
    keys_len: u32,
    ending_len: u32,
}

impl Keys {
    /// `keys` starts with the first, and the next command is `line_len` bytes from there.
    #[inline(always)]
    pub fn new(touch: Option<Ttl>, with_cas: bool, mut keys: &[u8], line_len: usize) -> Option<Self> {
        while let [rest @ .., b' '] = keys {
            keys = rest;
        }
        let (keys_len, ending_len) = (keys.len() as u32, (line_len - keys.len()) as u32);
        (!keys.is_empty() && !has_long_key(keys)).then_some(Self { touch, with_cas, keys_len, ending_len })
    }
}

pub fn say<'a>(line: &'static str) -> Command<'a> {
    Command::Answer(Answer::line(line), Dialect::TEXT)
}

fn say_unless<'a>(noreply: bool, line: &'static str) -> Command<'a> {
    Command::Answer(Answer::line(line), Dialect::Text { noreply })
}

impl Parser {
    #[inline(always)]
    pub(super) fn parse_text<'a>(&mut self, input: &'a [u8], searched: usize) -> Parsed<'a> {
        let end = memchr::memchr(b'\n', &input[searched..]).map(|at| searched + at);
        if end.unwrap_or(input.len()) > LINE_BYTES_MAX
            && !self.allows_long_line(input, end.unwrap_or(input.len()))
        {
            return Some((Command::Close(None), input.len()));
        }
        let Some(end) = end else {
            self.state = State::Command { searched: input.len() };
            return None;
        };
        self.state = State::START;
        let line = input[..end].strip_suffix(b"\r").unwrap_or(&input[..end]);
        let taken = end + 1;
        match line {
            _ if self.locked => parse_login(line, input, taken),
            [b'g', b'e', b't', b' ', keys @ ..] => {
                Some(self.start_keys(None, false, keys, line, input, taken))
            }
            [b'm', b'g', b' ', rest @ ..] => Some((meta::get(Words(rest)), taken)),
            [b's', b'e', b't', b' ', rest @ ..] => {
                self.parse_storage(Mode::Set, false, Words(rest), input, taken)
            }
            [b'm', b's', b' ', rest @ ..] => self.parse_meta_set(Words(rest), input, taken),
            _ => self.parse_rarer(line, input, taken),
        }
    }

    #[cold]
    fn allows_long_line(&self, input: &[u8], len: usize) -> bool {
        let name = Words(&input[..LINE_BYTES_MAX]).next();
        len <= KEY_LINE_BYTES_MAX && !self.locked && matches!(name, Some(b"get" | b"gets" | b"gat" | b"gats"))
    }

    #[inline(never)]
    fn parse_rarer<'a>(&mut self, line: &'a [u8], input: &'a [u8], taken: usize) -> Parsed<'a> {
        let mut words = Words(line);
        let command = match words.next().unwrap_or_default() {
            _ if line.len() < 2 => say(BAD_FORMAT),
            name @ (b"get" | b"gets") => {
                return Some(self.start_keys(None, name == b"gets", words.0, line, input, taken));
            }
            name @ (b"gat" | b"gats") => match (words.next().map(words::ttl), words.clone().next()) {
                (_, None) => say(BAD_FORMAT),
                (Some(Some(ttl)), _) => {
                    return Some(self.start_keys(Some(ttl), name == b"gats", words.0, line, input, taken));
                }
                _ => say(BAD_TTL),
            },
            b"set" => return self.parse_storage(Mode::Set, false, words, input, taken),
            b"cas" => return self.parse_storage(Mode::Set, true, words, input, taken),
            b"add" => return self.parse_storage(Mode::Add, false, words, input, taken),
            b"replace" => return self.parse_storage(Mode::Replace, false, words, input, taken),
            b"append" => return self.parse_storage(Mode::Append, false, words, input, taken),
            b"prepend" => return self.parse_storage(Mode::Prepend, false, words, input, taken),
            b"ms" => return self.parse_meta_set(words, input, taken),
            b"delete" => match words.next() {
                Some(key) => keyed(key, Ok(Op::Delete(Delete::default())), words),
                None => say(BAD_FORMAT),
            },
            name @ (b"incr" | b"decr") => with_argument(words, |delta| {
                let delta = number(delta).ok_or("CLIENT_ERROR invalid numeric delta argument")?;
                Ok(Op::Count(Count { down: name == b"decr", delta, ..Count::default() }))
            }),
            b"touch" => with_argument(words, |ttl| words::ttl(ttl).map(Op::Touch).ok_or(BAD_TTL)),
            b"mg" => meta::get(words),
            b"md" => meta::delete(words),
            b"ma" => meta::arithmetic(words),
            b"me" => meta::debug(words),
            b"mn" => say("MN"),
            name => admin::parse(name, words),
        };
        Some((command, taken))
    }

    #[inline(always)]
    fn start_keys<'a>(
        &mut self,
        touch: Option<Ttl>,
        with_cas: bool,
        keys: &[u8],
        line: &[u8],
        input: &'a [u8],
        taken: usize,
    ) -> (Command<'a>, usize) {
        let keys = words::skip_spaces(keys);
        let start = line.len() - keys.len();
        let Some(keys) = Keys::new(touch, with_cas, keys, taken - start) else {
            return (say(BAD_FORMAT), taken);
        };
        let (command, taken) = self.next_key(keys, &input[start..]);
        (command, start + taken)
    }

    #[inline(always)]
    pub(super) fn next_key<'a>(&mut self, keys: Keys, input: &'a [u8]) -> (Command<'a>, usize) {
        let (key, is_last, taken) = self.take_key(keys, input);
        let op = keys.touch.map_or(Op::Get, Op::Touch);
        let dialect = Dialect::Retrieval { with_cas: keys.with_cas, is_last };
        (Command::Keyed(Request { op, dialect, key, value: &[], opaque: &[] }), taken)
    }

    /// The key at the start of `input`, whether it is the last, and the bytes that it took.
    #[inline(always)]
    pub(super) fn take_key<'a>(&mut self, keys: Keys, input: &'a [u8]) -> (&'a [u8], bool, usize) {
        let end = keys.keys_len as usize;
        let (key, rest) = input[..end].split_at(words::word_len(&input[..end]));
        let rest = words::skip_spaces(rest);
        if rest.is_empty() {
            self.state = State::START;
            return (key, true, end + keys.ending_len as usize);
        }
        self.state = State::Keys(Keys { keys_len: rest.len() as u32, ..keys });
        (key, false, end - rest.len())
    }

    #[inline(always)]
    fn parse_storage<'a>(
        &mut self,
        mode: Mode,
        compares: bool,
        mut words: Words<'a>,
        input: &'a [u8],
        taken: usize,
    ) -> Parsed<'a> {
        let (Some(key), Some(flags), Some(ttl), Some(len)) =
            (words.next(), words.next(), words.next(), words.next().and_then(words::data_len))
        else {
            return Some((say(BAD_FORMAT), taken));
        };
        let noreply = words.clone().end_in_noreply();
        let compare = if compares { words.next().and_then(number).map(Some) } else { Some(None) };
        let (Some(flags), Some(ttl), Some(compare), ..=KEY_BYTES_MAX) =
            (number(flags), words::ttl(ttl), compare, key.len())
        else {
            self.skip(len + 2);
            return Some((say_unless(noreply, BAD_FORMAT), taken));
        };
        let write = Write { mode, flags, ttl, compare, ..Write::default() };
        self.with_data(write, Dialect::Text { noreply }, (key, key.len()), &[], len, input, taken)
    }

    /// Completes a write of `len` bytes whose command took the first `taken` bytes of `input`.
    #[allow(clippy::too_many_arguments)]
    #[inline(always)]
    pub(super) fn with_data<'a>(
        &mut self,
        write: Write,
        dialect: Dialect,
        (key, decoded_key_len): (&'a [u8], usize),
        opaque: &'a [u8],
        len: usize,
        input: &'a [u8],
        taken: usize,
    ) -> Parsed<'a> {
        let request = Request { op: Op::Write(write), dialect, key, value: &[], opaque };
        let block_len = len + dialect.terminator().len();
        if !self.size_limit.admits(decoded_key_len, write.flags, len) {
            self.skip(block_len);
            return Some((
                Command::Keyed(Request { op: Op::Refuse(write.refused(Refusal::TooLarge, len)), ..request }),
                taken,
            ));
        }
        if len >= PAGE_BYTES {
            return Some((Command::Upload(request, len), taken));
        }
        let command = match input.get(taken..taken + block_len)?.split_at(len) {
            (value, [] | [b'\r', b'\n']) => Command::Keyed(Request { value, ..request }),
            _ => {
                let (answer, dialect) = dialect.bad_terminator();
                Command::Answer(answer, dialect)
            }
        };
        Some((command, taken + block_len))
    }
}

#[inline(always)]
fn has_long_key(mut keys: &[u8]) -> bool {
    while keys.len() > KEY_BYTES_MAX {
        let Some(space) = memchr::memrchr(b' ', &keys[..=KEY_BYTES_MAX]) else { return true };
        keys = &keys[space + 1..];
    }
    false
}

fn with_argument<'a>(
    mut words: Words<'a>,
    op: impl FnOnce(&[u8]) -> Result<Op, &'static str>,
) -> Command<'a> {
    match (words.next(), words.next()) {
        (Some(key), Some(argument)) => keyed(key, op(argument), words),
        _ => say(BAD_FORMAT),
    }
}

fn keyed<'a>(key: &'a [u8], op: Result<Op, &'static str>, rest: Words) -> Command<'a> {
    let noreply = rest.end_in_noreply();
    match op {
        _ if key.len() > KEY_BYTES_MAX => say_unless(noreply, BAD_FORMAT),
        Ok(op) => {
            Command::Keyed(Request { op, dialect: Dialect::Text { noreply }, key, value: &[], opaque: &[] })
        }
        Err(line) => say_unless(noreply, line),
    }
}

/// Under `-Y` the first command must be a `set` whose value is a user, a space and a password.
#[cold]
fn parse_login<'a>(line: &[u8], input: &'a [u8], taken: usize) -> Parsed<'a> {
    let mut words = Words(line);
    let len = match (words.next(), words.nth(3).and_then(number::<u32>)) {
        (Some(b"set"), Some(len)) if (len as usize) < PAGE_BYTES => len as usize,
        (Some(b"set"), Some(_)) => return Some((say("CLIENT_ERROR auth token too long"), taken)),
        _ => return Some((say("CLIENT_ERROR unauthenticated"), taken)),
    };
    let token = input.get(taken..taken + len + 2)?.strip_suffix(b"\r\n");
    let command = match token.map(|token| (token, memchr::memchr(b' ', token))) {
        Some((token, Some(space))) => Command::Admin(
            Admin::Login { user: &token[..space], password: &token[space + 1..] },
            Dialect::TEXT,
        ),
        Some(_) => say("CLIENT_ERROR bad authentication token format"),
        None => say("CLIENT_ERROR bad command line termination"),
    };
    Some((command, taken + len + 2))
}
