//! Replies that wait outside the output: for the rest of their round, or for values from flash.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::base::operation::{Item, Key, Now, Outcome};
use crate::protocol::Options;
use crate::protocol::reply::{self, Rendered, ReplyBuffer};
use crate::store::flash_read::Read;
use crate::store::{Body, Store};

/// A request that has run and has found an item whose value is on flash.
pub struct Deferred {
    options: Options,
    key: Box<[u8]>,
    /// As it was when the request ran, and when that was.
    item: Item<'static>,
    now: Now,
    /// `None` while a flash job has the read.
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
    pub fn pin(mut self: Box<Self>, store: &mut Store, hash: u64) -> Box<Self> {
        let key = Key { bytes: &self.key, hash };
        let (read, is_read_often) = store.read_flash(key).expect("the request has just found the stub");
        (self.read, self.is_read_often) = (Some(read), is_read_often);
        self
    }

    /// Renders a hit whose value ends with `inline`, or else a miss.
    pub fn render(&self, room: &mut ReplyBuffer, inline: Option<&[u8]>) -> Rendered {
        let outcome = inline.map_or(Outcome::Missing, |inline| Outcome::Found(Item { inline, ..self.item }));
        reply::render(room, &self.key, &self.options, &outcome, self.now)
    }
}

pub enum Part {
    Body(Arc<Body>),
    Deferred(Box<Deferred>),
}

#[derive(Default)]
pub struct Replies {
    bytes: Vec<u8>,
    /// How many of the bytes have been taken out.
    taken: usize,
    /// Each with its place among the bytes.
    parts: VecDeque<(usize, Part)>,
    is_unready: bool,
}

impl Replies {
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn capacity(&self) -> usize {
        self.bytes.capacity()
    }

    /// Whether a reply was deferred.
    #[inline]
    pub fn is_unready(&self) -> bool {
        self.is_unready
    }

    pub fn push(&mut self, reply: &[u8], body: Option<(usize, &Arc<Body>)>) {
        self.parts.extend(body.map(|(at, body)| (self.bytes.len() + at, Part::Body(Arc::clone(body)))));
        self.bytes.extend_from_slice(reply);
    }

    pub fn defer(&mut self, deferred: Box<Deferred>) {
        self.parts.push_back((self.bytes.len(), Part::Deferred(deferred)));
        self.is_unready = true;
    }

    pub fn deferred_mut(&mut self, part: usize) -> Option<&mut Deferred> {
        match &mut self.parts[part].1 {
            Part::Deferred(deferred) => Some(deferred),
            Part::Body(_) => None,
        }
    }

    /// The values among them that have left the cache since.
    pub fn orphaned_bytes(&self) -> usize {
        let orphaned = |(_, part): &(_, Part)| match part {
            Part::Body(body) if body.is_orphan() => body.len(),
            _ => 0,
        };
        self.parts.iter().map(orphaned).sum()
    }

    pub fn drop_reads(&mut self, is_unwanted: impl Fn(&Read) -> bool) {
        for part in 0..self.parts.len() {
            self.deferred_mut(part).and_then(|deferred| deferred.read.take_if(|read| is_unwanted(read)));
        }
    }

    /// How many of the next parts have reads of at most `bytes_max` together, or a single read, and how
    /// much those take.
    pub fn measure_window(&self, bytes_max: usize) -> (usize, usize) {
        let mut bytes = 0;
        for (count, (_, part)) in self.parts.iter().enumerate() {
            let Part::Deferred(deferred) = part else { continue };
            let more = deferred.read.as_ref().map_or(0, Read::page_bytes);
            if bytes > 0 && bytes + more > bytes_max {
                return (count, bytes);
            }
            bytes += more;
        }
        (self.parts.len(), bytes)
    }

    /// Takes out the next part, with the bytes before it.
    pub fn pop_part(&mut self) -> (&[u8], Part) {
        let (at, part) = self.parts.pop_front().expect("a part is left");
        (&self.bytes[std::mem::replace(&mut self.taken, at)..at], part)
    }

    /// The bytes after the last part, once that has been taken out.
    pub fn last_bytes(&self) -> Option<&[u8]> {
        self.parts.is_empty().then(|| &self.bytes[self.taken..])
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.parts.clear();
        (self.taken, self.is_unready) = (0, false);
    }
}
