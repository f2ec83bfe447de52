//! Reads the reply to the oldest open request. Anything else in its place is out of order.

use std::str::FromStr;

use crate::model::{Action, Digest, Mode, Reply, Sight};
use crate::requests::Form;

pub enum Fault {
    Incomplete,
    Unexpected,
}

type Reading<T> = Result<T, Fault>;

/// The reply and its length. That is zero where a later reply shows that this one was silence.
pub fn read(form: Form, key: &[u8], action: &Action, bytes: &[u8]) -> Reading<(Reply, usize)> {
    let mut rest = bytes;
    let silence = if matches!(action, Action::Read { .. }) { Reply::Missing } else { yes() };
    let reply = match form {
        Form::Nothing if bytes.is_empty() => return Err(Fault::Incomplete),
        Form::Nothing => Some(Reply::Unheard),
        Form::Value => value(&mut rest, key)?,
        Form::End => Some(exactly(&mut rest, "END")?),
        Form::Exactly(text) => Some(exactly(&mut rest, text)?),
        Form::Stats => Some(stats(&mut rest)?),
        Form::Line => Some(classic(line(&mut rest)?, action)?),
        Form::Meta { opaque, is_quiet } => meta(&mut rest, opaque, is_quiet, action)?,
        Form::Binary { opcode, opaque, is_quiet } => {
            binary(&mut rest, opcode, opaque, is_quiet, key, action)?
        }
    };
    Ok(reply.map_or((silence, 0), |reply| (reply, bytes.len() - rest.len())))
}

fn yes() -> Reply {
    Reply::Yes(Sight::default())
}

fn expect(holds: bool) -> Reading<()> {
    holds.then_some(()).ok_or(Fault::Unexpected)
}

fn take<'a>(rest: &mut &'a [u8], len: usize) -> Reading<&'a [u8]> {
    rest.split_off(..len).ok_or(Fault::Incomplete)
}

fn block<'a>(rest: &mut &'a [u8], len: usize) -> Reading<&'a [u8]> {
    take(rest, len + 2)?.strip_suffix(b"\r\n").ok_or(Fault::Unexpected)
}

fn line<'a>(rest: &mut &'a [u8]) -> Reading<&'a [u8]> {
    let end = memchr::memchr(b'\r', rest).ok_or(Fault::Incomplete)?;
    block(rest, end)
}

fn words(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    line.split(|&byte| byte == b' ')
}

fn number<T: FromStr>(word: Option<&[u8]>) -> Reading<T> {
    word.and_then(|word| str::from_utf8(word).ok()?.parse().ok()).ok_or(Fault::Unexpected)
}

fn exactly(rest: &mut &[u8], text: &str) -> Reading<Reply> {
    expect(line(rest)? == text.as_bytes()).map(|()| yes())
}

fn stats(rest: &mut &[u8]) -> Reading<Reply> {
    let end = memchr::memmem::find(rest, b"END\r\n").ok_or(Fault::Incomplete)?;
    expect(take(rest, end + 5)?.starts_with(b"STAT ")).map(|()| yes())
}

fn value(rest: &mut &[u8], key: &[u8]) -> Reading<Option<Reply>> {
    let after_key = line(rest)?.strip_prefix(b"VALUE ").and_then(|line| line.strip_prefix(key));
    let Some([b' ', numbers @ ..]) = after_key else { return Ok(None) };
    let mut words = words(numbers);
    let (flags, len) = (Some(number(words.next())?), number(words.next())?);
    let cas = words.next().map(|word| number(Some(word))).transpose()?;
    Ok(Some(Reply::Yes(Sight { value: Some(Digest::of(block(rest, len)?)), flags, cas, ..Sight::default() })))
}

fn classic(line: &[u8], action: &Action) -> Reading<Reply> {
    Ok(match (line, action) {
        (b"STORED", Action::Write { .. }) | (b"DELETED", Action::Delete { .. }) => yes(),
        (b"TOUCHED", Action::Read { .. }) => yes(),
        (b"NOT_FOUND", _) => Reply::Missing,
        (b"NOT_STORED", _) => Reply::NotStored,
        (b"EXISTS", _) => Reply::Exists,
        (b"CLIENT_ERROR cannot increment or decrement non-numeric value", _) => Reply::NotANumber,
        (b"SERVER_ERROR object too large for cache", _) => Reply::TooLarge,
        _ if line.starts_with(b"SERVER_ERROR out of memory") => Reply::NoMemory,
        (_, Action::Count { .. }) => {
            Reply::Yes(Sight { number: Some(number(Some(line))?), ..Sight::default() })
        }
        _ => return Err(Fault::Unexpected),
    })
}

/// An error line has no opaque, so a request that could get one is never sent as quiet.
fn meta(rest: &mut &[u8], opaque: u32, is_quiet: bool, action: &Action) -> Reading<Option<Reply>> {
    let line = line(rest)?;
    let is_meta = matches!(line.first_chunk(), Some(b"VA " | b"HD " | b"EN " | b"NF " | b"NS " | b"EX "));
    if !is_meta {
        return if is_quiet { Ok(None) } else { classic(line, action).map(Some) };
    }
    let (mut words, mut sight, mut is_mine) = (words(&line[3..]), Sight::default(), false);
    let len = line.starts_with(b"VA").then(|| number(words.next())).transpose()?;
    for word in words {
        let token = word.get(1..);
        match word.first() {
            Some(b'O') => is_mine = number::<u32>(token)? == opaque,
            Some(b'c') => sight.cas = Some(number(token)?),
            Some(b'f') => sight.flags = Some(number(token)?),
            Some(b't') => sight.ttl = Some(number(token)?),
            Some(b'X') => sight.is_stale = true,
            Some(b'Z') => sight.is_claimed = true,
            Some(b'W') => sight.has_won = true,
            _ => return Err(Fault::Unexpected),
        }
    }
    if !is_mine {
        return expect(is_quiet).map(|()| None);
    }
    match (len, action) {
        (Some(len), Action::Count { .. }) => sight.number = Some(number(Some(block(rest, len)?))?),
        (Some(len), _) => sight.value = Some(Digest::of(block(rest, len)?)),
        (None, _) => {}
    }
    Ok(Some(match &line[..2] {
        b"VA" | b"HD" => Reply::Yes(sight),
        b"EN" | b"NF" => Reply::Missing,
        b"NS" => Reply::NotStored,
        _ => Reply::Exists,
    }))
}

fn big_endian(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

fn binary(
    rest: &mut &[u8],
    opcode: u8,
    opaque: u32,
    is_quiet: bool,
    key: &[u8],
    action: &Action,
) -> Reading<Option<Reply>> {
    let header = take(rest, 24)?;
    expect(header[0] == 0x81)?;
    if big_endian(&header[12..16]) != opaque.into() {
        return expect(is_quiet).map(|()| None);
    }
    let mut body = take(rest, big_endian(&header[8..12]) as usize)?;
    let (extras, echoed_key) = (take(&mut body, header[4].into())?, take(&mut body, header[3].into())?);
    expect(header[1] == opcode && echoed_key == if matches!(opcode, 0x0c | 0x0d) { key } else { &[] })?;
    let sight = Sight { cas: Some(big_endian(&header[16..])), ..Sight::default() };
    Ok(Some(match (header[7], action) {
        (0, Action::Read { .. }) => Reply::Yes(Sight {
            value: Some(Digest::of(body)),
            flags: Some(big_endian(extras) as u32),
            ..sight
        }),
        (0, Action::Count { .. }) => Reply::Yes(Sight { number: Some(big_endian(body)), ..sight }),
        (0, Action::Write { .. }) => Reply::Yes(sight),
        (0, _) => yes(),
        (1, Action::Write { mode: Mode::Replace, .. })
        | (2, Action::Write { mode: Mode::Add, .. })
        | (5, _) => Reply::NotStored,
        (1, _) => Reply::Missing,
        (2, _) => Reply::Exists,
        (3, _) => Reply::TooLarge,
        (6, _) => Reply::NotANumber,
        (0x82, _) => Reply::NoMemory,
        _ => return Err(Fault::Unexpected),
    }))
}
