//! The data block that follows a storage command, in any protocol.

use super::state::ParserState;
use crate::base::operation::{Op, PAGE_BYTES, Refusal, SizeLimit};
use crate::protocol::answer::Answer;
use crate::protocol::command::{Command, Parsed};
use crate::protocol::request::{Options, Request};

/// A storage command without its data.
pub struct StorageCommand<'a> {
    pub key: &'a [u8],
    /// What the key's length will be once it is decoded.
    pub key_len: usize,
    pub options: Options,
    pub value_len: usize,
}

impl<'a> StorageCommand<'a> {
    /// Completes a command that took the first `taken` bytes of `input`.
    #[inline(always)]
    pub fn with_data(
        self,
        state: &mut ParserState,
        limit: SizeLimit,
        input: &'a [u8],
        taken: usize,
    ) -> Parsed<'a> {
        let Self { key, key_len, mut options, value_len } = self;
        let block_len = value_len + options.dialect.terminator().len();
        if let Op::Write(write) = options.op
            && !limit.admits(key_len, write.flags, value_len)
        {
            *state = ParserState::skipping(block_len);
            options.op = Op::Refuse(write.refused(Refusal::TooLarge, value_len));
            return Some((Command::keyed(key, options), taken));
        }
        if value_len >= PAGE_BYTES {
            return Some((Command::Upload { key, options, value_len }, taken));
        }
        let command = match input.get(taken..taken + block_len)?.split_at(value_len) {
            (value, [] | [b'\r', b'\n']) => Command::Keyed(Request::other(key, value), options),
            _ => {
                let (answer, dialect) = Answer::bad_terminator(options.dialect);
                Command::Answer(answer, dialect)
            }
        };
        Some((command, taken + block_len))
    }
}
