//! Writes requests in each of the three protocols.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use fastrand::Rng;

use crate::model::{Action, Mode};
use crate::scenario::Dice;

pub const BINARY_FLUSH: u8 = 0x08;
pub const BINARY_QUIT: u8 = 0x07;
pub const BINARY_NOOP: u8 = 0x0a;

/// The reply that a request is due.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// One key of a classic retrieval: a value, or nothing.
    Value,
    /// What ends a retrieval. It is no request of its own.
    End,
    Exactly(&'static str),
    Stats,
    Line,
    Nothing,
    Meta {
        opaque: u32,
        is_quiet: bool,
    },
    Binary {
        opcode: u8,
        opaque: u32,
        is_quiet: bool,
    },
}

impl Form {
    pub fn may_be_silent(self) -> bool {
        matches!(
            self,
            Self::Nothing | Self::Meta { is_quiet: true, .. } | Self::Binary { is_quiet: true, .. }
        )
    }
}

/// The bytes that a client has yet to send.
#[derive(Default)]
pub struct Requests {
    pub bytes: Vec<u8>,
    last_opaque: u32,
}

impl Requests {
    pub fn put(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.bytes.extend_from_slice(bytes.as_ref());
        self
    }

    pub fn number(&mut self, before: &str, number: impl itoa::Integer) -> &mut Self {
        self.put(before).put(itoa::Buffer::new().format(number))
    }

    fn optional(&mut self, before: &str, number: Option<impl itoa::Integer>) -> &mut Self {
        if let Some(number) = number {
            self.number(before, number);
        }
        self
    }

    fn next_opaque(&mut self) -> u32 {
        self.last_opaque += 1;
        self.last_opaque
    }

    /// Any classic command on one key but a retrieval.
    pub fn classic(&mut self, key: &[u8], action: &Action, value: &[u8], noreply: bool) -> Form {
        match *action {
            Action::Read { touch, .. } => self.put("touch ").put(key).optional(" ", touch),
            Action::Write { mode, flags, ttl, compare, .. } => {
                let names = ["set ", "add ", "replace ", "append ", "prepend "];
                self.put(if compare.is_some() { "cas " } else { names[mode as usize] }).put(key);
                self.number(" ", flags).number(" ", ttl).number(" ", value.len()).optional(" ", compare)
            }
            Action::Delete { .. } => self.put("delete ").put(key),
            Action::Count { down, delta, .. } => {
                self.put(if down { "decr " } else { "incr " }).put(key).number(" ", delta)
            }
            Action::Invalidate | Action::Wipe => unreachable!("no such command"),
        };
        self.put(if noreply { " noreply\r\n" } else { "\r\n" });
        if let Action::Write { .. } = action {
            self.put(value).put("\r\n");
        }
        if noreply { Form::Nothing } else { Form::Line }
    }

    pub fn meta(
        &mut self,
        key: &[u8],
        action: &Action,
        value: &[u8],
        is_quiet: bool,
        random: &mut Rng,
    ) -> Form {
        self.put(match action {
            Action::Read { .. } => "mg ",
            Action::Write { .. } => "ms ",
            Action::Count { .. } => "ma ",
            _ => "md ",
        });
        let is_encoded = key.len() <= 180 && random.one_in(8);
        _ = if is_encoded { self.put(BASE64_STANDARD.encode(key)) } else { self.put(key) };
        match *action {
            Action::Read { touch: None, create: None, .. } => {
                self.put(random.among([" v", " v f t", " v c t", " c"]))
            }
            Action::Read { touch, create, .. } => {
                self.put(" v f c").optional(" T", touch).optional(" N", create)
            }
            Action::Write { mode, flags, ttl, compare, .. } => {
                self.number(" ", value.len()).put([" MS", " ME", " MR", " MA", " MP"][mode as usize]);
                self.number(" F", flags)
                    .number(" T", ttl)
                    .optional(" C", compare)
                    .put(random.among(["", " c"]))
            }
            Action::Delete { compare } => self.optional(" C", compare),
            Action::Invalidate => self.put(" I"),
            Action::Count { down, delta, initial } => {
                self.put(if down { " v c MD" } else { " v" }).number(" D", delta).optional(" N0 J", initial)
            }
            Action::Wipe => unreachable!("no such command"),
        };
        let opaque = self.next_opaque();
        self.put(if is_encoded { " b" } else { "" }).put(if is_quiet { " q" } else { "" });
        self.number(" O", opaque).put("\r\n");
        if let Action::Write { .. } = action {
            self.put(value).put("\r\n");
        }
        Form::Meta { opaque, is_quiet }
    }

    pub fn binary(
        &mut self,
        key: &[u8],
        action: &Action,
        value: &[u8],
        is_quiet: bool,
        random: &mut Rng,
    ) -> Form {
        let mut extras = [0; 20];
        let (opcodes, extras_len, compare) = match *action {
            Action::Read { touch: None, .. } => (random.among([[0x00, 0x09], [0x0c, 0x0d]]), 0, None),
            Action::Read { touch: Some(ttl), .. } => {
                extras[..4].copy_from_slice(&ttl.to_be_bytes());
                ([0x1d, 0x1e], 4, None)
            }
            Action::Write { mode: Mode::Append, .. } => ([0x0e, 0x19], 0, None),
            Action::Write { mode: Mode::Prepend, .. } => ([0x0f, 0x1a], 0, None),
            Action::Write { mode, flags, ttl, compare, .. } => {
                extras[..4].copy_from_slice(&flags.to_be_bytes());
                extras[4..8].copy_from_slice(&ttl.to_be_bytes());
                ([0x01 + mode as u8, 0x11 + mode as u8], 8, compare)
            }
            Action::Delete { compare } => ([0x04, 0x14], 0, compare),
            Action::Count { down, delta, initial } => {
                extras[..8].copy_from_slice(&delta.to_be_bytes());
                extras[8..16].copy_from_slice(&initial.unwrap_or(0).to_be_bytes());
                extras[16..].fill(if initial.is_some() { 0 } else { 0xff });
                (if down { [0x06, 0x16] } else { [0x05, 0x15] }, 20, None)
            }
            Action::Invalidate | Action::Wipe => unreachable!("no such command"),
        };
        let opcode = opcodes[usize::from(is_quiet)];
        let opaque = self.packet(opcode, compare.unwrap_or(0), [&extras[..extras_len], key, value]);
        Form::Binary { opcode, opaque, is_quiet }
    }

    pub fn keyless_binary(&mut self, opcode: u8, extras: &[u8]) -> Form {
        Form::Binary { opcode, opaque: self.packet(opcode, 0, [extras, &[], &[]]), is_quiet: false }
    }

    fn packet(&mut self, opcode: u8, cas: u64, [extras, key, value]: [&[u8]; 3]) -> u32 {
        let (opaque, body_len) = (self.next_opaque(), (extras.len() + key.len() + value.len()) as u32);
        self.put([0x80, opcode, 0, key.len() as u8, extras.len() as u8, 0, 0, 0]).put(body_len.to_be_bytes());
        self.put(opaque.to_be_bytes()).put(cas.to_be_bytes()).put(extras).put(key).put(value);
        opaque
    }
}
