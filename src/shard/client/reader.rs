//! Parses one round of requests from a connection's input, and stages them with the router.

use super::charge::{Charge, Payer, TransferKind};
use super::transfer::{Content, Transfer};
use super::upload::{self, Upload};
use crate::base::counters::Event;
use crate::observe::latency::RequestKind;
use crate::protocol::{Admin, Answer, Command, Dialect, Parser, Request};
use crate::shard::context::Context;
use crate::shard::route::Router;

/// A line of keys beyond this is a transfer.
const LONG_LINE_BYTES: usize = 16 << 10;
const LINE_REFUSED: Answer = Answer::line("SERVER_ERROR out of memory reading request");

#[derive(Clone, Copy)]
pub struct Limits {
    pub requests_max: usize,
    /// A `get` of many keys is one command.
    pub commands_max: usize,
    /// Nobody will hear the replies, so reads need not run.
    pub skips_reads: bool,
}

/// What a round consists of.
pub enum Work<'a> {
    Nothing,
    /// They have been staged. Each reply is expected to have this length.
    Requests {
        reply_len: u16,
    },
    /// It is a round of its own, so that it runs after all before it and before all after it.
    Admin(Admin<'a>, Dialect),
}

/// Why a round went no further.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    /// The rest of the input is for a later round.
    Enough,
    NeedsInput,
    Quit,
    /// The input makes no sense, so the connection closes.
    Error,
}

pub struct ParsedRound<'a> {
    pub taken: usize,
    pub requests: usize,
    pub kinds: [u16; RequestKind::COUNT],
    pub admin: Option<(Admin<'a>, Dialect)>,
    pub stop: Stop,
}

pub struct Reader<'r, 'a> {
    parser: Parser,
    router: &'r mut Router,
    cx: &'r mut Context,
    limits: Limits,
    input: &'a [u8],
    rest: &'a [u8],
    requests: usize,
    commands: usize,
    kinds: [u16; RequestKind::COUNT],
}

impl<'r, 'a> Reader<'r, 'a> {
    #[inline]
    pub fn new(
        parser: Parser,
        input: &'a [u8],
        limits: Limits,
        router: &'r mut Router,
        cx: &'r mut Context,
    ) -> Self {
        let kinds = [0; RequestKind::COUNT];
        Self { parser, router, cx, limits, input, rest: input, requests: 0, commands: 0, kinds }
    }

    /// Returns the round, and the parser as it stands after that.
    #[inline]
    pub fn read(mut self, transfer: &mut Option<Box<Transfer>>, payer: Payer) -> (ParsedRound<'a>, Parser) {
        let mut admin = None;
        let stop = loop {
            if transfer.is_some()
                && let Some(stop) = self.continue_transfer(transfer)
            {
                break stop;
            }
            self.read_usual_requests();
            if self.rest.is_empty() {
                break Stop::NeedsInput;
            } else if !self.has_room() {
                break Stop::Enough;
            }
            let Some((command, taken)) = self.parser.parse(self.rest) else {
                if self.parser.unfinished_line_len() <= LONG_LINE_BYTES || self.charge_line(transfer, payer) {
                    break Stop::NeedsInput;
                }
                continue;
            };
            match command {
                Command::Keyed(request, options) => {
                    if !(self.limits.skips_reads && options.op.is_read_only()) {
                        self.router.stage_with_options(Some(self.input), request, (&options, None), self.cx);
                    }
                    self.count(RequestKind::of(&options.op));
                }
                Command::Answer(answer, dialect) => self.answer(answer, dialect),
                Command::Quit(last_words) | Command::Close(last_words) => {
                    last_words.inspect(|&(answer, dialect)| self.router.stage_answer(answer, dialect));
                    (self.rest, self.requests) = (&[], self.requests + 1);
                    break if matches!(command, Command::Quit(_)) { Stop::Quit } else { Stop::Error };
                }
                Command::Admin(Admin::Login { user, .. }, _)
                    if self.parser.is_login_optional() && !self.cx.has_account(user) =>
                {
                    self.parser.forgo_login();
                    continue;
                }
                Command::Admin(..) if self.requests > 0 => break Stop::Enough,
                Command::Admin(command, dialect) => {
                    (self.rest, admin) = (&self.rest[taken..], Some((command, dialect)));
                    self.count(RequestKind::Other);
                    break if self.rest.is_empty() { Stop::NeedsInput } else { Stop::Enough };
                }
                Command::Upload { key, options, value_len } => {
                    if let Some((body, inline, rest)) =
                        upload::take_whole(&self.rest[taken..], value_len, options.dialect, payer.quota)
                    {
                        let request = Request::other(key, inline);
                        self.router.stage_with_options(
                            Some(self.input),
                            request,
                            (&options, Some(body)),
                            self.cx,
                        );
                        self.count(RequestKind::Set);
                        self.rest = rest;
                        continue;
                    }
                    let (upload, charge) = Upload::new(&self.rest[..taken], key, options, value_len, payer);
                    *transfer = Some(Box::new(Transfer { charge, content: Content::Upload(upload) }));
                }
                Command::Skipped => {}
            }
            self.rest = &self.rest[taken..];
        };
        if !self.is_in_line() {
            transfer.take_if(|transfer| transfer.is_line());
        }
        let Self { parser, cx, input, rest, requests, kinds, .. } = self;
        cx.counters.add(Event::Request, requests);
        cx.counters.add(Event::Yielded, usize::from(requests > 0 && admin.is_none() && stop == Stop::Enough));
        (ParsedRound { taken: input.len() - rest.len(), requests, kinds, admin, stop }, parser)
    }

    #[inline(always)]
    fn has_room(&self) -> bool {
        self.requests < self.limits.requests_max && self.commands < self.limits.commands_max
    }

    #[inline(always)]
    fn count(&mut self, kind: RequestKind) {
        self.requests += 1;
        if !self.parser.is_between_keys() {
            self.commands += 1;
            self.kinds[kind as usize] += 1;
        }
    }

    fn answer(&mut self, answer: Answer, dialect: Dialect) {
        self.router.stage_answer(answer, dialect);
        self.count(RequestKind::Other);
    }

    #[inline(never)]
    fn read_usual_requests(&mut self) {
        if self.parser.is_restricted() {
            return self.read_usual_gets();
        }
        let mut rest = self.rest;
        while self.has_room()
            && let Some((request, after)) = self.parser.parse_fast(rest)
        {
            if !(self.limits.skips_reads && request.form.is_read()) {
                self.router.stage(self.input, request, self.cx);
            }
            self.count(if request.form.is_read() { RequestKind::Get } else { RequestKind::Set });
            rest = after;
        }
        self.rest = rest;
    }

    /// A loop of its own, so that the other checks no rights.
    #[inline(never)]
    fn read_usual_gets(&mut self) {
        while self.has_room()
            && let Some((request, after)) = self.parser.parse_fast_get(self.rest)
        {
            if !self.limits.skips_reads {
                self.router.stage(self.input, request, self.cx);
            }
            self.count(RequestKind::Get);
            self.rest = after;
        }
    }

    #[inline]
    fn is_in_line(&self) -> bool {
        self.parser.is_between_keys() || self.parser.unfinished_line_len() > LONG_LINE_BYTES
    }

    /// `None` if the round can go on.
    #[inline(never)]
    fn continue_transfer(&mut self, slot: &mut Option<Box<Transfer>>) -> Option<Stop> {
        let Transfer { charge, content } = &mut **slot.as_mut()?;
        match content {
            Content::Line { is_refused: false } => return None,
            Content::Line { is_refused: true } => self.refuse_line(),
            Content::Upload(upload) => {
                if !upload.absorb(&mut self.rest, charge) {
                    return Some(if charge.shortage().is_some() { Stop::Enough } else { Stop::NeedsInput });
                }
                self.parser.skip(upload.unread_len());
                match upload.finish() {
                    Ok((request, options, body)) => {
                        self.router.stage_with_options(None, request, (options, body), self.cx)
                    }
                    Err((answer, dialect)) => self.router.stage_answer(answer, dialect),
                }
                self.count(RequestKind::Set);
            }
        }
        *slot = None;
        None
    }

    /// Charges what has come of a long line. False if the line has been refused instead.
    #[cold]
    fn charge_line(&mut self, slot: &mut Option<Box<Transfer>>, payer: Payer) -> bool {
        if self.rest.len() > payer.quota.line_bytes_max() {
            *slot = None;
            self.refuse_line();
            return false;
        }
        let start = || {
            let charge = Charge::new(payer, TransferKind::Line);
            Box::new(Transfer { charge, content: Content::Line { is_refused: false } })
        };
        let charge = &mut slot.get_or_insert_with(start).charge;
        charge.try_grow_to(self.rest.len());
        charge.try_grow_ahead(self.rest.len(), usize::MAX);
        true
    }

    fn refuse_line(&mut self) {
        self.parser.skip_line();
        self.answer(LINE_REFUSED, Dialect::TEXT);
    }
}
