//! A second grammar for the requests that make up nearly all traffic: reads, and the classic `set`.
//!
//! It takes only whole, well-formed requests in their usual spelling, in one pass, and leaves all else
//! to the full grammar. A seeded test holds the two to the same results.
//!
//! It stays because a pipelined key would take half as many instructions again without it:
//! `cargo bench --bench scaling -- grammar`.

use super::state::{Keys, LINE_BYTES_MAX, ParserState};
use super::words::{leading_number, token_len};
use crate::base::operation::{KEY_BYTES_MAX, PAGE_BYTES, SizeLimit, Ttl};
use crate::protocol::dialect::ECHO_NUMBERS;
use crate::protocol::packet::{self, Verb};
use crate::protocol::request::{Form, OPAQUE_BYTES_MAX, Request};

/// A request and the input after it.
pub type Taken<'a> = Option<(Request<'a>, &'a [u8])>;

#[inline(always)]
pub fn text<'a>(state: &mut ParserState, limit: SizeLimit, input: &'a [u8]) -> Taken<'a> {
    match input {
        [b'g', b'e', b't', b' ', rest @ ..] => get(state, rest),
        [b'm', b'g', b' ', rest @ ..] => meta_get(rest),
        [b's', b'e', b't', b' ', rest @ ..] => set(limit, rest),
        _ => None,
    }
}

/// For a read-only user, whose `mg` needs an option.
#[inline(always)]
pub fn text_get<'a>(state: &mut ParserState, input: &'a [u8]) -> Taken<'a> {
    get(state, input.strip_prefix(b"get ")?)
}

#[inline(always)]
pub fn listed_key<'a>(state: &mut ParserState, keys: Keys, input: &'a [u8]) -> Taken<'a> {
    let (key, is_last, taken) = keys.take(state, input);
    let form = Form::Get { with_cas: keys.with_cas, is_last };
    Some((Request { form, key, data: &[] }, &input[taken..]))
}

#[inline(always)]
fn get<'a>(state: &mut ParserState, input: &'a [u8]) -> Taken<'a> {
    match split_key(input)? {
        (key, [b'\r', b'\n', rest @ ..]) => {
            Some((Request { form: Form::Get { with_cas: false, is_last: true }, key, data: &[] }, rest))
        }
        _ => {
            let end = memchr::memchr(b'\n', &input[..input.len().min(LINE_BYTES_MAX)])?;
            let keys = Keys::new(None, false, input[..end].strip_suffix(b"\r")?, end + 1)?;
            listed_key(state, keys, input)
        }
    }
}

#[inline(always)]
fn set<'a>(limit: SizeLimit, input: &'a [u8]) -> Taken<'a> {
    let argument = |input: &'a [u8]| leading_number(input.strip_prefix(b" ")?);
    let (key, rest) = split_key(input)?;
    let (flags, rest) = argument(rest)?;
    let (ttl, rest) = argument(rest)?;
    let (len, rest) = argument(rest)?;
    let (noreply, data) = match rest {
        [b'\r', b'\n', data @ ..] => (false, data),
        _ => (true, rest.strip_prefix(b" noreply\r\n")?),
    };
    let (value, rest) = data.split_at_checked(len as usize)?;
    let fits = value.len() < PAGE_BYTES && limit.admits(key.len(), flags, value.len());
    let request = Request { form: Form::Set { flags, ttl: Ttl(ttl), noreply }, key, data: value };
    fits.then_some((request, rest.strip_prefix(b"\r\n")?))
}

#[inline(always)]
fn split_key(input: &[u8]) -> Option<(&[u8], &[u8])> {
    let len = token_len(input);
    (1..=KEY_BYTES_MAX).contains(&len).then(|| input.split_at(len))
}

#[inline(always)]
fn meta_get(input: &[u8]) -> Taken<'_> {
    let (key, mut rest) = split_key(input)?;
    let (mut echoes, mut shift, mut seen, mut opaque) = (0, 0, 0u64, &[][..]);
    let bit = |letter: u8| 1 << (letter & 63);
    while let &[b' ', letter, ref after @ ..] = rest {
        rest = after;
        match letter {
            _ if seen & bit(letter) != 0 => return None,
            b'v' | b'q' => {}
            b'k' | b'c' | b'f' | b'h' | b'l' | b's' | b't' | b'O' => {
                echoes |= u32::from(ECHO_NUMBERS[usize::from(letter)]) << shift;
                shift += 4;
                if letter == b'O' {
                    (opaque, rest) = rest.split_at(token_len(rest));
                }
            }
            _ => return None,
        }
        seen |= bit(letter);
    }
    let form = Form::MetaGet { echoes, value: seen & bit(b'v') != 0, quiet: seen & bit(b'q') != 0 };
    (opaque.len() <= OPAQUE_BYTES_MAX)
        .then_some((Request { form, key, data: opaque }, rest.strip_prefix(b"\r\n")?))
}

#[inline(always)]
pub fn binary_get(input: &[u8]) -> Taken<'_> {
    let (header, body) = input.split_first_chunk::<{ packet::HEADER_BYTES }>()?;
    // The key's length, no extras, and a body of that same length.
    let &[packet::REQUEST_MAGIC, opcode, 0, key_len, 0, _, _, _, 0, 0, 0, body_len, ..] = header else {
        return None;
    };
    let (key, rest) = body.split_at_checked(key_len.into())?;
    let is_get = matches!(packet::decode(opcode).0, Verb::Get | Verb::GetWithKey)
        && body_len == key_len
        && (1..=KEY_BYTES_MAX).contains(&key.len());
    let form = Form::BinaryGet { opcode, opaque: packet::opaque(header) };
    is_get.then_some((Request { form, key, data: &[] }, rest))
}
