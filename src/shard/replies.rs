//! Replies that wait outside the output: for the rest of their round, or for values that must be read first.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::piece::Piece;
use crate::base::operation::{Item, Key, Now, Outcome};
use crate::protocol::Options;
use crate::protocol::reply::{self, Rendered, ReplyBuffer};
use crate::store::Read;
use crate::store::{Body, Store};

/// A request that has run and has found an item whose value must be read.
pub struct Deferred {
    options: Options,
    key: Box<[u8]>,
    /// As it was when the request ran, and when that was.
    item: Item<'static>,
    now: Now,
    /// `None` while a job has the read.
    pub read: Option<Read>,
    pub is_read_often: bool,
}

impl Deferred {
    #[cold]
    pub fn new(options: Options, key: &[u8], item: Item<'static>, now: Now) -> Box<Self> {
        Box::new(Self { options, key: key.into(), item, now, read: None, is_read_often: false })
    }

    /// Makes sure of the value. The partition must not have been left since the request ran.
    #[cold]
    pub fn pin(mut self: Box<Self>, store: &mut Store, key: Key) -> Box<Self> {
        let (read, is_read_often) = store.forms().start_read(key);
        (self.read, self.is_read_often) = (Some(read), is_read_often);
        self
    }

    pub fn value_len(&self) -> usize {
        self.item.value_len as usize
    }

    /// Renders a hit whose value ends with `inline`, or else a miss.
    pub fn render(&self, room: &mut ReplyBuffer, inline: Option<&[u8]>) -> Rendered {
        let outcome = inline.map_or(Outcome::Missing, |inline| Outcome::Found(Item { inline, ..self.item }));
        reply::render(room, &self.key, &self.options, &outcome, self.now)
    }
}

pub enum Part {
    Piece(Piece),
    Deferred(Box<Deferred>),
    /// What was an unloaded piece: a range of the value that the read brings back.
    Reload(Option<Read>, Range<usize>),
}

impl Part {
    fn read(&mut self) -> Option<&mut Option<Read>> {
        match self {
            Self::Piece(_) => None,
            Self::Deferred(deferred) => Some(&mut deferred.read),
            Self::Reload(read, _) => Some(read),
        }
    }
}

#[derive(Default)]
pub struct Replies {
    bytes: Vec<u8>,
    /// How many of the bytes have been taken out.
    taken: usize,
    /// Each with its place among the bytes.
    parts: VecDeque<(usize, Part)>,
    value_bytes: usize,
    is_unready: bool,
}

impl Replies {
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn capacity(&self) -> usize {
        self.bytes.capacity()
    }

    /// What they hold of large values, and of values to be read.
    pub fn value_bytes(&self) -> usize {
        self.value_bytes
    }

    pub fn weigh(&mut self, bytes: usize) {
        self.value_bytes += bytes;
    }

    /// Whether any needs a read.
    #[inline]
    pub fn is_unready(&self) -> bool {
        self.is_unready
    }

    pub fn push(&mut self, reply: &[u8], body: Option<(usize, &Arc<Body>)>) {
        if let Some((at, body)) = body {
            self.parts.push_back((self.bytes.len() + at, Part::Piece(Piece::Body(Arc::clone(body), 0))));
            self.value_bytes += body.len();
        }
        self.bytes.extend_from_slice(reply);
    }

    /// Adds a reply together with the pages of its value.
    pub fn push_copied(&mut self, room: &ReplyBuffer, rendered: Rendered, pages: &[u8]) {
        let (before, after) = room[..rendered.len].split_at(rendered.body_at.unwrap_or(0));
        [before, pages, after].into_iter().for_each(|bytes| self.bytes.extend_from_slice(bytes));
    }

    /// Adds what a socket has not taken.
    pub fn push_backlog(&mut self, backlog: VecDeque<Piece>) {
        for piece in backlog {
            self.is_unready |= piece.is_unloaded();
            let part = match piece {
                Piece::Unloaded(source, range) => Part::Reload(Some(Read::new(source)), range),
                piece => Part::Piece(piece),
            };
            self.parts.push_back((self.bytes.len(), part));
        }
    }

    pub fn defer(&mut self, deferred: Box<Deferred>) {
        self.value_bytes += deferred.value_len();
        self.parts.push_back((self.bytes.len(), Part::Deferred(deferred)));
        self.is_unready = true;
    }

    /// The places of their reads, each with the number of its part.
    pub fn reads(&mut self) -> impl Iterator<Item = (usize, &mut Option<Read>)> {
        self.parts.iter_mut().enumerate().filter_map(|(number, (_, part))| Some((number, part.read()?)))
    }

    pub fn return_read(&mut self, part: usize, read: Read) {
        *self.parts[part].1.read().expect("the read was taken from there") = Some(read);
    }

    pub fn has_failed_reload(&self) -> bool {
        let has_failed = |read: &Option<Read>| read.as_ref().and_then(Read::outcome) != Some(Ok(()));
        self.parts.iter().any(|(_, part)| matches!(part, Part::Reload(read, _) if has_failed(read)))
    }

    /// Takes out the next part, with the bytes before it.
    pub fn pop_part(&mut self) -> Option<(&[u8], Part)> {
        let (at, part) = self.parts.pop_front()?;
        Some((&self.bytes[std::mem::replace(&mut self.taken, at)..at], part))
    }

    /// The bytes after the last part that has been taken out.
    pub fn last_bytes(&self) -> &[u8] {
        &self.bytes[self.taken..]
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.parts.clear();
        (self.taken, self.value_bytes, self.is_unready) = (0, 0, false);
    }
}
