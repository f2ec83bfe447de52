//! Finds the commands in a connection's input, which may end at any byte.

mod admin;
mod binary;
mod clearance;
mod data;
mod fast;
mod meta;
mod state;
mod text;
mod watch;
mod words;

pub use self::clearance::Clearance;
use self::state::ParserState;
use super::admin::Admin;
use super::answer::Answer;
use super::command::{Command, Parsed};
use super::packet::REQUEST_MAGIC;
use crate::base::operation::SizeLimit;
use crate::config::Protocol;
use crate::transfer::formats::handover::Skip;

/// The protocol state of one connection.
#[derive(Clone, Copy)]
pub struct Parser {
    state: ParserState,
    protocol: Protocol,
    size_limit: SizeLimit,
    clearance: Clearance,
    /// What it gets if its next command is no login.
    without_login: Clearance,
    /// The commands that it has refused for lack of rights, since they were last taken.
    denials: u32,
}

impl Parser {
    pub fn new(protocol: Protocol, size_limit: SizeLimit, locked: bool) -> Self {
        let clearance = if locked { Clearance::Locked } else { Clearance::Full };
        Self {
            state: ParserState::START,
            protocol,
            size_limit,
            clearance,
            without_login: clearance,
            denials: 0,
        }
    }

    /// One that `may_log_in` needs no password, but its client may have been set up to send one first.
    pub fn set_clearance(&mut self, clearance: Clearance, may_log_in: bool) {
        (self.clearance, self.without_login) =
            (if may_log_in { Clearance::Locked } else { clearance }, clearance);
    }

    /// Whether a login that it finds may be a plain `set` instead.
    pub fn is_login_optional(&self) -> bool {
        self.clearance != self.without_login
    }

    pub fn forgo_login(&mut self) {
        self.clearance = self.without_login;
    }

    pub fn take_denials(&mut self) -> u32 {
        std::mem::take(&mut self.denials)
    }

    /// Where it stands, in terms that any release understands. The bytes go before the rest of the
    /// input, and make a command of the keys that are left of a line.
    pub fn suspend(&self) -> (Protocol, Skip, Vec<u8>) {
        let (skip, start) = match self.state {
            ParserState::Command { .. } => (Skip::Bytes(0), String::new()),
            ParserState::Skip(bytes) => (Skip::Bytes(bytes), String::new()),
            ParserState::SkipLine => (Skip::Line, String::new()),
            ParserState::Keys(keys) => {
                let suffix = if keys.with_cas { "s" } else { "" };
                let touching = keys.touch.map(|ttl| format!("gat{suffix} {} ", ttl.0));
                (Skip::Bytes(0), touching.unwrap_or_else(|| format!("get{suffix} ")))
            }
        };
        (self.protocol, skip, start.into())
    }

    pub fn resume(&mut self, protocol: Protocol, skip: Skip) {
        if self.protocol == Protocol::Auto {
            self.protocol = protocol;
        }
        match skip {
            Skip::Bytes(bytes) => self.skip(bytes),
            Skip::Line => self.skip_line(),
        }
    }

    pub fn skip(&mut self, bytes: usize) {
        self.state = ParserState::skipping(bytes);
    }

    /// Gives up the unfinished line. The caller drops the part of it that it holds.
    pub fn skip_line(&mut self) {
        self.state = ParserState::SkipLine;
    }

    /// How much has come of a line that has not ended. Only the caller limits a line of keys, to under 4 GiB.
    #[inline]
    pub fn unfinished_line_len(&self) -> usize {
        if let ParserState::Command { searched } = self.state { searched } else { 0 }
    }

    #[inline]
    pub fn is_between_keys(&self) -> bool {
        matches!(self.state, ParserState::Keys(_))
    }

    /// Does what `parse` would if the next request is one of the usual ones, and nothing otherwise.
    #[inline(always)]
    pub fn parse_fast<'a>(&mut self, input: &'a [u8]) -> fast::Taken<'a> {
        match (self.state, self.protocol) {
            (ParserState::Keys(keys), _) if keys.touch.is_none() && !input.is_empty() => {
                fast::listed_key(&mut self.state, keys, input)
            }
            _ if self.is_restricted() => None,
            (ParserState::Command { searched: 0 }, Protocol::Binary) => fast::binary_get(input),
            (ParserState::Command { searched: 0 }, Protocol::Text) => {
                fast::text(&mut self.state, self.size_limit, input)
            }
            _ => None,
        }
    }

    #[inline(always)]
    pub fn is_restricted(&self) -> bool {
        self.clearance != Clearance::Full
    }

    /// The same for one that is restricted: only a plain `get`, and only if it may read.
    #[inline(always)]
    pub fn parse_fast_get<'a>(&mut self, input: &'a [u8]) -> fast::Taken<'a> {
        match (self.state, self.protocol) {
            _ if self.clearance == Clearance::Locked => None,
            (ParserState::Keys(keys), _) if keys.touch.is_none() && !input.is_empty() => {
                fast::listed_key(&mut self.state, keys, input)
            }
            (ParserState::Command { searched: 0 }, Protocol::Binary) => fast::binary_get(input),
            (ParserState::Command { searched: 0 }, Protocol::Text) => fast::text_get(&mut self.state, input),
            _ => None,
        }
    }

    /// `input` must start with all that earlier calls did not take.
    #[inline]
    pub fn parse<'a>(&mut self, input: &'a [u8]) -> Parsed<'a> {
        match self.clearance {
            Clearance::Full => self.parse_any(input, false),
            _ => self.parse_restricted(input),
        }
    }

    #[inline(never)]
    fn parse_restricted<'a>(&mut self, input: &'a [u8]) -> Parsed<'a> {
        loop {
            let before = self.state;
            let (mut command, taken) = self.parse_any(input, self.clearance == Clearance::Locked)?;
            let is_text_login = matches!(command, Command::Admin(Admin::Login { .. }, it) if !it.is_binary());
            let wants_no_reply = || {
                input
                    .split(|&byte| byte == b'\n')
                    .next()
                    .is_some_and(|line| line.trim_ascii_end().ends_with(b" noreply"))
            };
            if self.is_login_optional() && (!is_text_login || wants_no_reply()) {
                (self.state, self.clearance) = (before, self.without_login);
                continue;
            } else if self.clearance == Clearance::ReadOnly
                && let Err(dialect) = clearance::restrict(&mut command, &mut self.state)
            {
                self.denials = self.denials.saturating_add(1);
                command = Command::Answer(Answer::READ_ONLY, dialect);
            }
            return Some((command, taken));
        }
    }

    #[inline(always)]
    fn parse_any<'a>(&mut self, input: &'a [u8], locked: bool) -> Parsed<'a> {
        let first = *input.first()?;
        let Self { state, protocol, size_limit, .. } = self;
        match *state {
            ParserState::Keys(keys) => Some(text::next_key(state, keys, input)),
            ParserState::Command { searched } => {
                if *protocol == Protocol::Auto {
                    *protocol = if first == REQUEST_MAGIC { Protocol::Binary } else { Protocol::Text };
                }
                if *protocol == Protocol::Binary {
                    binary::parse(state, *size_limit, locked, input)
                } else {
                    text::parse(state, *size_limit, locked, input, searched)
                }
            }
            ParserState::Skip(bytes) => {
                let taken = bytes.min(input.len());
                *state = ParserState::skipping(bytes - taken);
                Some((Command::Skipped, taken))
            }
            ParserState::SkipLine => {
                let end = memchr::memchr(b'\n', input).inspect(|_| *state = ParserState::START);
                Some((Command::Skipped, end.map_or(input.len(), |end| end + 1)))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::operation::KEY_BYTES_MAX;
    use crate::protocol::request::OPAQUE_BYTES_MAX;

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

    /// Follows the fast path as far as it goes, checking each step, and returns what is left.
    fn rest_after_fast_path(protocol: Protocol, mut input: &[u8]) -> &[u8] {
        let mut fast = Parser::new(protocol, SizeLimit::new(1024, true), false);
        let (mut full, shown) = (fast, input.escape_ascii());
        while let Some((request, rest)) = fast.parse_fast(input) {
            let Some((Command::Keyed(expected, options), taken)) = full.parse(input) else {
                panic!("only the fast path accepts {shown}");
            };
            let found = request.expand(|options, value| (request.key, value, *options));
            assert_eq!(found, (expected.key, expected.data, options), "{shown}");
            assert_eq!(rest, &input[taken..], "{shown}");
            input = rest;
        }
        assert_eq!(format!("{:?}", fast.parse(input)), format!("{:?}", full.parse(input)), "{shown}");
        input
    }

    #[test]
    fn usual_requests_take_the_fast_path() {
        for (protocol, request) in samples() {
            assert_eq!(rest_after_fast_path(protocol, &request.repeat(2)), b"", "{}", request.escape_ascii());
        }
    }

    #[test]
    fn the_fast_path_agrees_with_the_full_parser_on_damaged_requests() {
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
            rest_after_fast_path(protocol, &input);
        }
    }

    #[test]
    fn a_locked_connection_has_no_fast_path() {
        for (protocol, request) in samples() {
            assert!(Parser::new(protocol, SizeLimit::new(1024, true), true).parse_fast(&request).is_none());
        }
    }
}
