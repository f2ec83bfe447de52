//! Holds the commands of a connection against what it may do to items.
//!
//! It judges the operation that all three protocols lower to. A connection that may do anything never comes here.

use super::state::ParserState;
use crate::base::operation::Op;
use crate::protocol::command::Command;
use crate::protocol::dialect::Dialect;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clearance {
    Full,
    ReadOnly,
    /// Only logging in is allowed.
    Locked,
}

/// Makes a command one that a read-only user may give. If there is none, it sets `state` to pass over the
/// rest of the command, and returns the dialect in which to refuse.
pub fn restrict(command: &mut Command, state: &mut ParserState) -> Result<(), Dialect> {
    match command {
        Command::Keyed(_, options) => {
            match &mut options.op {
                op if op.may_change() => {}
                // The right to refill an item is not for one who cannot, and would be lost to those who can.
                Op::Fetch(fetch) if fetch.recache.is_some() => {}
                Op::Fetch(fetch) => {
                    fetch.never_wins = true;
                    return Ok(());
                }
                _ => return Ok(()),
            }
            if matches!(options.dialect, Dialect::Retrieval { is_last: false, .. }) {
                *state = ParserState::SkipLine;
            }
            Err(options.dialect)
        }
        Command::Upload { options, value_len, .. } => {
            *state = ParserState::skipping(*value_len + options.dialect.terminator().len());
            Err(options.dialect)
        }
        _ => Ok(()),
    }
}
