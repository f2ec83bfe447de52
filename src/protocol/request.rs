//! An operation on one key.
//!
//! A [`Request`] is small enough to stay in registers, and its [`Form`] says all that there is to say
//! about the usual ones. Any other has its [`Options`] beside it.

use super::dialect::{Dialect, Wants};
use crate::base::operation::{Fetch, Op, Ttl, Write};

pub const OPAQUE_BYTES_MAX: usize = 31;

#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    pub form: Form,
    pub key: &'a [u8],
    /// The inline part of the value to write, or the `O` token of a [`Form::MetaGet`].
    pub data: &'a [u8],
}

#[derive(Clone, Copy, Debug)]
pub enum Form {
    Get {
        with_cas: bool,
        is_last: bool,
    },
    MetaGet {
        echoes: u32,
        value: bool,
        quiet: bool,
    },
    BinaryGet {
        opcode: u8,
        opaque: u32,
    },
    Set {
        flags: u32,
        ttl: Ttl,
        noreply: bool,
    },
    /// See its [`Options`].
    Other,
}

/// What to do with a key and how to answer, with room for all that any protocol can ask.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Options {
    pub op: Op,
    pub dialect: Dialect,
    opaque: [u8; OPAQUE_BYTES_MAX],
    opaque_len: u8,
}

impl Options {
    #[inline(always)]
    pub fn new(op: Op, dialect: Dialect) -> Self {
        Self { op, dialect, opaque: [0; OPAQUE_BYTES_MAX], opaque_len: 0 }
    }

    #[inline(always)]
    pub(super) fn with_opaque(mut self, token: &[u8]) -> Self {
        if !token.is_empty() {
            self.opaque[..token.len()].copy_from_slice(token);
            self.opaque_len = token.len() as u8;
        }
        self
    }

    /// A meta command's `O` token.
    pub(super) fn opaque(&self) -> &[u8] {
        &self.opaque[..self.opaque_len.into()]
    }
}

impl Form {
    /// Whether it is known, without any options, to be a read that changes nothing.
    #[inline(always)]
    pub fn is_read(self) -> bool {
        !matches!(self, Self::Set { .. } | Self::Other)
    }
}

impl<'a> Request<'a> {
    #[inline(always)]
    pub fn other(key: &'a [u8], value: &'a [u8]) -> Self {
        Self { form: Form::Other, key, data: value }
    }

    /// Calls `run` with the options and the value that the form stands for, unless it is `Other`. Each
    /// form has a call of its own, so that an inlined `run` is compiled for that form alone.
    #[inline(always)]
    pub fn expand<T>(self, run: impl FnOnce(&Options, &'a [u8]) -> T) -> T {
        match self.form {
            Form::Get { with_cas, is_last } => {
                run(&Options::new(Op::Get, Dialect::Retrieval { with_cas, is_last }), &[])
            }
            Form::MetaGet { echoes, value, quiet } => {
                let dialect =
                    Dialect::Meta(Wants { echoes: echoes.into(), value, quiet, ..Wants::default() });
                run(&Options::new(Op::Fetch(Fetch::default()), dialect).with_opaque(self.data), &[])
            }
            Form::BinaryGet { opcode, opaque } => {
                run(&Options::new(Op::Get, Dialect::Binary { opcode, opaque }), &[])
            }
            Form::Set { flags, ttl, noreply } => {
                let op = Op::Write(Write { flags, ttl, ..Write::default() });
                run(&Options::new(op, Dialect::Text { noreply }), self.data)
            }
            Form::Other => unreachable!("it has its options beside it"),
        }
    }
}
