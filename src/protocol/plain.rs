//! A short cut for the requests that make up nearly all traffic: plain reads, and the classic `set`.
//!
//! A [`Request`] has room for every option of every protocol, and building and moving one costs
//! more than a lookup. A [`Plain`] stays in registers. The short cut takes only whole, well-formed
//! requests in their usual spelling, and leaves all else to [`Parser::parse`].

use super::binary::{self, Verb};
use super::meta::{ECHO_NUMBERS, OPAQUE_BYTES_MAX, Wants};
use super::text::Keys;
use super::words::{leading_number, token_len};
use super::{Dialect, LINE_BYTES_MAX, Parser, Request, State};
use crate::base::operation::{Fetch, KEY_BYTES_MAX, Op, PAGE_BYTES, Ttl, Write};
use crate::config::Protocol;

#[derive(Clone, Copy, Debug)]
pub struct Plain<'a> {
    pub form: Form,
    pub key: &'a [u8],
    /// The value of a `set`, or the `O` token of an `mg`.
    pub extra: &'a [u8],
}

#[derive(Clone, Copy, Debug)]
pub enum Form {
    Get { with_cas: bool, is_last: bool },
    MetaGet { echoes: u32, value: bool, quiet: bool },
    BinaryGet { opcode: u8, opaque: u32 },
    Set { flags: u32, ttl: Ttl, noreply: bool },
}

impl<'a> Plain<'a> {
    #[inline(always)]
    pub fn is_read(&self) -> bool {
        !matches!(self.form, Form::Set { .. })
    }

    /// Calls `run` with the request that this stands for. Each form has a call of its own, so that
    /// an inlined `run` is compiled for that form alone.
    #[inline(always)]
    pub fn expand<T>(self, run: impl FnOnce(&Request<'a>) -> T) -> T {
        let request = |op, dialect| Request { op, dialect, key: self.key, value: &[], opaque: &[] };
        match self.form {
            Form::Get { with_cas, is_last } => {
                run(&request(Op::Get, Dialect::Retrieval { with_cas, is_last }))
            }
            Form::MetaGet { echoes, value, quiet } => {
                let dialect =
                    Dialect::Meta(Wants { echoes: echoes.into(), value, quiet, ..Wants::default() });
                run(&Request { opaque: self.extra, ..request(Op::Fetch(Fetch::default()), dialect) })
            }
            Form::BinaryGet { opcode, opaque } => run(&request(Op::Get, Dialect::Binary { opcode, opaque })),
            Form::Set { flags, ttl, noreply } => {
                let op = Op::Write(Write { flags, ttl, ..Write::default() });
                run(&Request { value: self.extra, ..request(op, Dialect::Text { noreply }) })
            }
        }
    }
}

/// A request and the input after it.
type Taken<'a> = Option<(Plain<'a>, &'a [u8])>;

impl Parser {
    /// Does what `parse` would if the next request is a plain one, and nothing otherwise.
    #[inline(always)]
    pub fn parse_plain<'a>(&mut self, input: &'a [u8]) -> Taken<'a> {
        match (self.state, self.protocol) {
            (State::Keys(keys), _) if keys.touch.is_none() && !input.is_empty() => {
                self.listed_key(keys, input)
            }
            _ if self.locked => None,
            (State::Command { searched: 0 }, Protocol::Binary) => binary_get(input),
            (State::Command { searched: 0 }, Protocol::Text) => match input {
                [b'g', b'e', b't', b' ', rest @ ..] => self.get(rest),
                [b'm', b'g', b' ', rest @ ..] => meta_get(rest),
                [b's', b'e', b't', b' ', rest @ ..] => self.set(rest),
                _ => None,
            },
            _ => None,
        }
    }

    #[inline(always)]
    fn listed_key<'a>(&mut self, keys: Keys, input: &'a [u8]) -> Taken<'a> {
        let (key, is_last, taken) = self.take_key(keys, input);
        let form = Form::Get { with_cas: keys.with_cas, is_last };
        Some((Plain { form, key, extra: &[] }, &input[taken..]))
    }

    #[inline(always)]
    fn get<'a>(&mut self, input: &'a [u8]) -> Taken<'a> {
        match split_key(input)? {
            (key, [b'\r', b'\n', rest @ ..]) => {
                Some((Plain { form: Form::Get { with_cas: false, is_last: true }, key, extra: &[] }, rest))
            }
            _ => {
                let end = memchr::memchr(b'\n', &input[..input.len().min(LINE_BYTES_MAX)])?;
                let keys = Keys::new(None, false, input[..end].strip_suffix(b"\r")?, end + 1)?;
                self.listed_key(keys, input)
            }
        }
    }

    #[inline(always)]
    fn set<'a>(&self, input: &'a [u8]) -> Taken<'a> {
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
        let fits = value.len() < PAGE_BYTES && self.size_limit.admits(key.len(), flags, value.len());
        let plain = Plain { form: Form::Set { flags, ttl: Ttl(ttl), noreply }, key, extra: value };
        fits.then_some((plain, rest.strip_prefix(b"\r\n")?))
    }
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
        .then_some((Plain { form, key, extra: opaque }, rest.strip_prefix(b"\r\n")?))
}

#[inline(always)]
fn binary_get(input: &[u8]) -> Taken<'_> {
    let (header, body) = input.split_first_chunk::<{ binary::HEADER_BYTES }>()?;
    // The key's length, no extras, and a body of that same length.
    let &[binary::REQUEST_MAGIC, opcode, 0, key_len, 0, _, _, _, 0, 0, 0, body_len, ..] = header else {
        return None;
    };
    let (key, rest) = body.split_at_checked(key_len.into())?;
    let is_plain = matches!(binary::decode(opcode).0, Verb::Get | Verb::GetWithKey)
        && body_len == key_len
        && (1..=KEY_BYTES_MAX).contains(&key.len());
    let form = Form::BinaryGet { opcode, opaque: binary::opaque(header) };
    is_plain.then_some((Plain { form, key, extra: &[] }, rest))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::operation::SizeLimit;
    use crate::protocol::Command;

    fn samples() -> Vec<(Protocol, Vec<u8>)> {
        let (longest, token) = ("k".repeat(KEY_BYTES_MAX), "7".repeat(OPAQUE_BYTES_MAX));
        let text = [
            "get key\r\n".into(),
            format!("get {longest}\r\n"),
            format!("get a {longest} key:0000000001 b\r\n"),
            "mg key\r\n".into(),
            format!("mg key:0000000001 t s l v h f q c O{token} k\r\n"),
            "set key 0 0 2\r\nhi\r\n".into(),
            "set key 4294967295 4294967295 0 noreply\r\n\r\n".into(),
            format!("set key 0 9 962\r\n{}\r\n", "v".repeat(962)),
        ];
        let binary = [0x00, 0x09, 0x0c, 0x0d].map(|opcode| {
            [&[0x80, opcode, 0, 3, 0, 0, 0, 0, 0, 0, 0, 3, 1, 2, 3, 4][..], &[0; 8], b"key"].concat()
        });
        let text = text.into_iter().map(|request: String| (Protocol::Text, request.into_bytes()));
        text.chain(binary.map(|request| (Protocol::Binary, request))).collect()
    }

    /// Follows the short cut as far as it goes, checking each step, and returns what is left.
    fn rest_after_short_cut(protocol: Protocol, mut input: &[u8]) -> &[u8] {
        let mut short = Parser::new(protocol, SizeLimit::new(1024, true), false);
        let (mut full, shown) = (short, input.escape_ascii());
        while let Some((plain, rest)) = short.parse_plain(input) {
            let Some((Command::Keyed(expected), taken)) = full.parse(input) else {
                panic!("only the short cut accepts {shown}");
            };
            assert_eq!(plain.expand(|request| format!("{request:?}")), format!("{expected:?}"), "{shown}");
            assert_eq!(rest, &input[taken..], "{shown}");
            input = rest;
        }
        assert_eq!(format!("{:?}", short.parse(input)), format!("{:?}", full.parse(input)), "{shown}");
        input
    }

    #[test]
    fn usual_requests_take_the_short_cut() {
        for (protocol, request) in samples() {
            assert_eq!(rest_after_short_cut(protocol, &request.repeat(2)), b"", "{}", request.escape_ascii());
        }
    }

    #[test]
    fn the_short_cut_agrees_with_the_full_parser_on_damaged_requests() {
        let (samples, mut random) = (samples(), fastrand::Rng::with_seed(1));
        for _ in 0..100_000 {
            let (protocol, mut input) = samples[random.usize(..samples.len())].clone();
            input.extend(&samples[random.usize(..samples.len())].1);
            for _ in 0..random.usize(1..4) {
                let reach = if random.bool() { 40 } else { input.len() };
                let at = random.usize(..=reach.min(input.len()));
                let byte = random.choice(*b"  \r\n\t\0\x01\xff-+019vqkOTb").filter(|_| random.u8(..4) > 0);
                let byte = byte.unwrap_or_else(|| random.u8(..));
                match random.u8(..8) {
                    0 => input.truncate(at),
                    1 | 2 if at < input.len() => _ = input.remove(at),
                    3 | 4 if at < input.len() => input[at] = byte,
                    _ => input.insert(at, byte),
                }
            }
            rest_after_short_cut(protocol, &input);
        }
    }

    #[test]
    fn a_locked_connection_has_no_short_cut() {
        for (protocol, request) in samples() {
            assert!(Parser::new(protocol, SizeLimit::new(1024, true), true).parse_plain(&request).is_none());
        }
    }
}
