//! Requests of the binary protocol.

use super::admin;
use super::data::StorageCommand;
use super::state::ParserState;
use super::words::Words;
use crate::base::operation::{
    Count, Delete, KEY_BYTES_MAX, Lifetime, Mode, Op, PAGE_BYTES, SizeLimit, Ttl, Write,
};
use crate::protocol::admin::Admin;
use crate::protocol::answer::Answer;
use crate::protocol::command::{Command, Parsed};
use crate::protocol::dialect::Dialect;
use crate::protocol::packet::{HEADER_BYTES, REQUEST_MAGIC, Status, Verb, decode, field, opaque};
use crate::protocol::request::Options;

const BODY_BYTES_MAX: usize = 1 << 30;

#[inline(always)]
fn has_right_shape(verb: Verb, extras_len: usize, key_len: usize, value_len: usize) -> bool {
    match (verb, extras_len, key_len, value_len) {
        (_, _, key_len, _) if key_len > KEY_BYTES_MAX => false,
        (Verb::Get | Verb::GetWithKey | Verb::Delete, 0, 1.., 0)
        | (Verb::Touch | Verb::GetAndTouch | Verb::GetAndTouchWithKey, 4, 1.., 0)
        | (Verb::Store(Mode::Set | Mode::Add | Mode::Replace), 8, 1.., _)
        | (Verb::Store(Mode::Append | Mode::Prepend), 0, 1.., _)
        | (Verb::Increment | Verb::Decrement, 20, 1.., 0)
        | (Verb::Quit | Verb::Noop | Verb::Version | Verb::SaslList, 0, 0, 0)
        | (Verb::Flush, 0 | 4, 0, 0)
        | (Verb::Stat, 0, _, 0)
        | (Verb::SaslAuth, 0, 1.., ..PAGE_BYTES)
        | (Verb::Unknown, ..) => true,
        _ => false,
    }
}

#[inline(always)]
pub fn parse<'a>(state: &mut ParserState, limit: SizeLimit, locked: bool, input: &'a [u8]) -> Parsed<'a> {
    if input[0] != REQUEST_MAGIC {
        return Some((Command::Close(None), input.len()));
    }
    let header: &[u8; HEADER_BYTES] = input.first_chunk()?;
    let (verb, quiet) = decode(header[1]);
    let dialect = Dialect::Binary { opcode: header[1], opaque: opaque(header) };
    let (key_len, extras_len) = (usize::from(u16::from_be_bytes(field(header, 2))), usize::from(header[4]));
    let body_len = u32::from_be_bytes(field(header, 8)) as usize;
    let cas = u64::from_be_bytes(field(header, 16));

    let close = |status| Some((Command::Close(Some((Answer::status(status), dialect))), input.len()));
    let Some(value_len) = body_len.checked_sub(extras_len + key_len) else {
        return close(Status::UnknownCommand);
    };
    if locked && !matches!(verb, Verb::SaslList | Verb::SaslAuth | Verb::Version) {
        return close(Status::AuthFailure);
    }
    if body_len > BODY_BYTES_MAX || !has_right_shape(verb, extras_len, key_len, value_len) {
        return close(Status::InvalidArguments);
    }

    let taken = HEADER_BYTES + extras_len + key_len;
    let (extras, key) = input.get(HEADER_BYTES..taken)?.split_at(extras_len);
    let ttl_at = |at| Ttl(u32::from_be_bytes(field(extras, at)));
    let compare = Some(cas).filter(|&cas| cas != 0);
    let op = match verb {
        Verb::Get | Verb::GetWithKey => Op::Get,
        Verb::Touch | Verb::GetAndTouch | Verb::GetAndTouchWithKey => Op::Touch(ttl_at(0)),
        Verb::Store(mode) => {
            let write = if extras.is_empty() {
                Write { mode, compare, ..Write::default() }
            } else {
                let removes_if_refused = mode == Mode::Set;
                let mode = if compare.is_some() { Mode::Set } else { mode };
                let flags = u32::from_be_bytes(field(extras, 0));
                Write { mode, flags, ttl: ttl_at(4), compare, removes_if_refused, ..Write::default() }
            };
            let options = Options::new(Op::Write(write), dialect);
            return StorageCommand { key, key_len, options, value_len }.with_data(state, limit, input, taken);
        }
        Verb::Delete => Op::Delete(Delete { compare, ..Delete::default() }),
        Verb::Increment | Verb::Decrement => Op::Count(Count {
            down: verb == Verb::Decrement,
            delta: u64::from_be_bytes(field(extras, 0)),
            initial: u64::from_be_bytes(field(extras, 8)),
            lifetime: Lifetime {
                create: Some(ttl_at(16)).filter(|ttl| ttl.0 != u32::MAX),
                ..Lifetime::default()
            },
            compare: cas,
            new_cas: 0,
        }),
        Verb::SaslAuth => {
            let login = plain_login(key, input.get(taken..taken + value_len)?);
            return Some((Command::Admin(login, dialect), taken + value_len));
        }
        Verb::Unknown => {
            *state = ParserState::skipping(value_len);
            return Some((Command::Answer(Answer::status(Status::UnknownCommand), dialect), taken));
        }
        _ => return Some((keyless(verb, quiet, dialect, extras, key), taken)),
    };
    Some((Command::keyed(key, Options::new(op, dialect)), taken))
}

#[inline(never)]
fn keyless<'a>(verb: Verb, quiet: bool, dialect: Dialect, extras: &[u8], group: &[u8]) -> Command<'a> {
    match verb {
        Verb::Quit => Command::Quit((!quiet).then_some((Answer::OK, dialect))),
        Verb::Version => Command::Answer(Answer::VERSION, dialect),
        Verb::SaslList => Command::Admin(Admin::ListMechanisms, dialect),
        Verb::Flush => {
            let delay = extras.first_chunk().copied().map_or(0, u32::from_be_bytes);
            Command::Admin(Admin::Flush(Ttl(delay)), dialect)
        }
        Verb::Stat => match admin::stats(&Words(group).collect::<Vec<_>>()) {
            Ok(Admin::Dump { .. }) | Err(_) => Command::Answer(Answer::status(Status::NotFound), dialect),
            Ok(admin) => Command::Admin(admin, dialect),
        },
        _ => Command::Answer(Answer::OK, dialect),
    }
}

/// PLAIN is an identity to act as, a user and a password, with a zero byte between them. Anything
/// else logs in as nobody, and fails.
#[cold]
fn plain_login<'a>(mechanism: &[u8], message: &'a [u8]) -> Admin<'a> {
    let mut parts = message.splitn(3, |&byte| byte == 0).skip(1);
    match (mechanism, parts.next(), parts.next()) {
        (b"PLAIN", Some(user), Some(password)) => Admin::Login { user, password },
        _ => Admin::Login { user: &[], password: &[] },
    }
}
