//! What the parser finds in a client's input.

use super::admin::Admin;
use super::answer::Answer;
use super::dialect::Dialect;
use super::request::{Options, Request};

#[derive(Clone, Copy, Debug)]
pub enum Command<'a> {
    Keyed(Request<'a>, Options),
    /// A write whose value is a page or more. The caller collects that many bytes, and a terminator.
    Upload {
        key: &'a [u8],
        options: Options,
        value_len: usize,
    },
    Answer(Answer, Dialect),
    /// Parsing one changes no state, so a caller that is not ready can parse it again later.
    Admin(Admin<'a>, Dialect),
    /// The input was the data of a refused write, or the rest of a refused line.
    Skipped,
    /// The client asks to close, with the last reply if it gets one.
    Quit(Option<(Answer, Dialect)>),
    /// The same for input that the server cannot go on from.
    Close(Option<(Answer, Dialect)>),
}

/// A command and the number of bytes it took, or `None` until more input arrives.
pub type Parsed<'a> = Option<(Command<'a>, usize)>;

impl<'a> Command<'a> {
    #[inline(always)]
    pub(super) fn keyed(key: &'a [u8], options: Options) -> Self {
        Self::Keyed(Request::other(key, &[]), options)
    }

    pub(super) fn say(line: &'static str) -> Self {
        Self::Answer(Answer::line(line), Dialect::TEXT)
    }
}
