//! Lines, and the classic commands.

use super::data::StorageCommand;
use super::state::{Keys, LINE_BYTES_MAX, ParserState};
use super::words::{self, BAD_FORMAT, BAD_TTL, Words, number};
use super::{admin, meta};
use crate::base::operation::{Count, Delete, KEY_BYTES_MAX, Mode, Op, PAGE_BYTES, SizeLimit, Ttl, Write};
use crate::protocol::admin::Admin;
use crate::protocol::answer::Answer;
use crate::protocol::command::{Command, Parsed};
use crate::protocol::dialect::Dialect;
use crate::protocol::request::Options;

fn say_unless<'a>(noreply: bool, line: &'static str) -> Command<'a> {
    Command::Answer(Answer::line(line), Dialect::Text { noreply })
}

#[inline(always)]
pub fn parse<'a>(
    state: &mut ParserState,
    limit: SizeLimit,
    locked: bool,
    input: &'a [u8],
    searched: usize,
) -> Parsed<'a> {
    let end = memchr::memchr(b'\n', &input[searched..]).map(|at| searched + at);
    if end.unwrap_or(input.len()) > LINE_BYTES_MAX && (locked || !is_line_of_keys(input)) {
        return Some((Command::Close(None), input.len()));
    }
    let Some(end) = end else {
        *state = ParserState::Command { searched: input.len() };
        return None;
    };
    *state = ParserState::START;
    let line = input[..end].strip_suffix(b"\r").unwrap_or(&input[..end]);
    let taken = end + 1;
    match line {
        _ if locked => parse_login(line, input, taken),
        [b'g', b'e', b't', b' ', keys @ ..] => Some(start_keys(state, None, false, keys, line, input, taken)),
        [b'm', b'g', b' ', rest @ ..] => Some((meta::get(Words(rest)), taken)),
        [b's', b'e', b't', b' ', rest @ ..] => {
            parse_storage(state, limit, Mode::Set, false, Words(rest), input, taken)
        }
        [b'm', b's', b' ', rest @ ..] => meta::set(state, limit, Words(rest), input, taken),
        _ => parse_rarer(state, limit, line, input, taken),
    }
}

#[cold]
fn is_line_of_keys(input: &[u8]) -> bool {
    matches!(Words(&input[..LINE_BYTES_MAX]).next(), Some(b"get" | b"gets" | b"gat" | b"gats"))
}

#[inline(never)]
fn parse_rarer<'a>(
    state: &mut ParserState,
    limit: SizeLimit,
    line: &'a [u8],
    input: &'a [u8],
    taken: usize,
) -> Parsed<'a> {
    let mut words = Words(line);
    let command = match words.next().unwrap_or_default() {
        _ if line.len() < 2 => Command::say(BAD_FORMAT),
        name @ (b"get" | b"gets") => {
            return Some(start_keys(state, None, name == b"gets", words.0, line, input, taken));
        }
        name @ (b"gat" | b"gats") => match (words.next().map(words::ttl), words.clone().next()) {
            (_, None) => Command::say(BAD_FORMAT),
            (Some(Some(ttl)), _) => {
                return Some(start_keys(state, Some(ttl), name == b"gats", words.0, line, input, taken));
            }
            _ => Command::say(BAD_TTL),
        },
        b"set" => return parse_storage(state, limit, Mode::Set, false, words, input, taken),
        b"cas" => return parse_storage(state, limit, Mode::Set, true, words, input, taken),
        b"add" => return parse_storage(state, limit, Mode::Add, false, words, input, taken),
        b"replace" => return parse_storage(state, limit, Mode::Replace, false, words, input, taken),
        b"append" => return parse_storage(state, limit, Mode::Append, false, words, input, taken),
        b"prepend" => return parse_storage(state, limit, Mode::Prepend, false, words, input, taken),
        b"ms" => return meta::set(state, limit, words, input, taken),
        b"delete" => match words.next() {
            Some(key) => keyed(key, Ok(Op::Delete(Delete::default())), words),
            None => Command::say(BAD_FORMAT),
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
        b"mn" => Command::say("MN"),
        name => admin::parse(name, words),
    };
    Some((command, taken))
}

#[inline(always)]
fn start_keys<'a>(
    state: &mut ParserState,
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
        return (Command::say(BAD_FORMAT), taken);
    };
    let (command, taken) = next_key(state, keys, &input[start..]);
    (command, start + taken)
}

#[inline(always)]
pub fn next_key<'a>(state: &mut ParserState, keys: Keys, input: &'a [u8]) -> (Command<'a>, usize) {
    let (key, is_last, taken) = keys.take(state, input);
    let op = keys.touch.map_or(Op::Get, Op::Touch);
    let dialect = Dialect::Retrieval { with_cas: keys.with_cas, is_last };
    (Command::keyed(key, Options::new(op, dialect)), taken)
}

#[inline(always)]
fn parse_storage<'a>(
    state: &mut ParserState,
    limit: SizeLimit,
    mode: Mode,
    compares: bool,
    mut words: Words<'a>,
    input: &'a [u8],
    taken: usize,
) -> Parsed<'a> {
    let (Some(key), Some(flags), Some(ttl), Some(len)) =
        (words.next(), words.next(), words.next(), words.next().and_then(words::data_len))
    else {
        return Some((Command::say(BAD_FORMAT), taken));
    };
    let noreply = words.clone().end_in_noreply();
    let compare = if compares { words.next().and_then(number).map(Some) } else { Some(None) };
    let (Some(flags), Some(ttl), Some(compare), ..=KEY_BYTES_MAX) =
        (words::storage_flags(flags), words::storage_ttl(ttl), compare, key.len())
    else {
        *state = ParserState::skipping(len + 2);
        return Some((say_unless(noreply, BAD_FORMAT), taken));
    };
    let write = Write { mode, flags, ttl, compare, ..Write::default() };
    let options = Options::new(Op::Write(write), Dialect::Text { noreply });
    StorageCommand { key, key_len: key.len(), options, value_len: len }.with_data(state, limit, input, taken)
}

fn with_argument<'a>(
    mut words: Words<'a>,
    op: impl FnOnce(&[u8]) -> Result<Op, &'static str>,
) -> Command<'a> {
    match (words.next(), words.next()) {
        (Some(key), Some(argument)) => keyed(key, op(argument), words),
        _ => Command::say(BAD_FORMAT),
    }
}

fn keyed<'a>(key: &'a [u8], op: Result<Op, &'static str>, rest: Words) -> Command<'a> {
    let noreply = rest.end_in_noreply();
    match op {
        _ if key.len() > KEY_BYTES_MAX => say_unless(noreply, BAD_FORMAT),
        Ok(op) => Command::keyed(key, Options::new(op, Dialect::Text { noreply })),
        Err(line) => say_unless(noreply, line),
    }
}

/// Under `-Y` the first command must be a `set` whose value is a user, a space and a password.
#[cold]
fn parse_login<'a>(line: &[u8], input: &'a [u8], taken: usize) -> Parsed<'a> {
    let mut words = Words(line);
    let len = match (words.next(), words.nth(3).and_then(number::<u32>)) {
        (Some(b"set"), Some(len)) if (len as usize) < PAGE_BYTES => len as usize,
        (Some(b"set"), Some(_)) => return Some((Command::say("CLIENT_ERROR auth token too long"), taken)),
        _ => return Some((Command::say("CLIENT_ERROR unauthenticated"), taken)),
    };
    let token = input.get(taken..taken + len + 2)?.strip_suffix(b"\r\n");
    let command = match token.map(|token| (token, memchr::memchr(b' ', token))) {
        Some((token, Some(space))) => Command::Admin(
            Admin::Login { user: &token[..space], password: &token[space + 1..] },
            Dialect::TEXT,
        ),
        Some(_) => Command::say("CLIENT_ERROR bad authentication token format"),
        None => Command::say("CLIENT_ERROR bad command line termination"),
    };
    Some((command, taken + len + 2))
}
