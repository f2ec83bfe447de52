//! Copies from a shardcached, and follows it: each `replicate next` brings changes and a slice of a scan.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{io, iter, mem};

use super::sink::{Fetches, Sink};
use super::source::{Connection, number, unexpected};
use crate::base::operation::{KEY_BYTES_MAX, Now};
use crate::base::prefix_set::PrefixSet;
use crate::formats::feed::{self, Status, VERSION};
use crate::formats::frame::{self, malformed};
use crate::formats::item;
use crate::observe::warming::FillState;
use crate::shard::WhenFull;

/// Between two requests, unless the last left something to ask for.
const INTERVAL: Duration = Duration::from_millis(10);
/// Far above what a source with the most shards sends.
const FRAMES_BYTES_MAX: usize = 128 << 20;
const SCAN_BYTES_MAX: usize = 2 << 20;

/// False if the source does not know the command.
pub fn start(connection: &mut Connection, sink: &mut Sink) -> io::Result<bool> {
    let request = format!("replicate start {VERSION}\r\n");
    let line = sink.ask_patiently(|| connection.ask(request.as_bytes()).map(Vec::from))?;
    match line.strip_prefix(b"OK ").and_then(number) {
        Some(1..=VERSION) => Ok(true),
        _ if line == b"ERROR" => Ok(false),
        _ => Err(unexpected(&line)),
    }
}

/// Returns only with the reason why it has ended.
pub fn follow(mut connection: Connection, sink: &mut Sink) -> io::Error {
    let now = sink.now();
    sink.warming().note_current_at(now.micros);
    let mut follower = Follower { sink, frames: Vec::new(), is_copying: true, asked_ahead: None };
    loop {
        if let Err(error) = follower.step(&mut connection) {
            return error;
        }
    }
}

struct Follower<'a> {
    sink: &'a mut Sink,
    frames: Vec<u8>,
    is_copying: bool,
    asked_ahead: Option<Request>,
}

#[derive(Clone, Copy)]
struct Request {
    asked: Now,
    scan_bytes: usize,
}

impl Follower<'_> {
    fn ask(&mut self, connection: &mut Connection) -> io::Result<Request> {
        let scan_bytes = if self.is_copying { self.sink.allowance().min(SCAN_BYTES_MAX) } else { 0 };
        let asked = self.sink.now();
        connection.send(format!("replicate next {scan_bytes}\r\n").as_bytes())?;
        Ok(Request { asked, scan_bytes })
    }

    fn step(&mut self, connection: &mut Connection) -> io::Result<()> {
        let Request { asked, scan_bytes } =
            self.asked_ahead.take().map_or_else(|| self.ask(connection), Ok)?;
        let line = connection.line()?;
        if let Some(reason) = line.strip_prefix(b"RESET ") {
            log::warn!("peer fill: dropping the copies and starting over: {}", reason.escape_ascii());
            return self.start_over(connection);
        }
        let len = line.strip_prefix(b"FEED ").and_then(number).filter(|&len| len <= FRAMES_BYTES_MAX);
        let mut frames = mem::take(&mut self.frames);
        frames.resize(len.ok_or_else(|| unexpected(line))?, 0);
        connection.fill(&mut frames)?;
        connection.end_block()?;
        // The source then makes the next slice meanwhile. Its reply would come before those of `mg`.
        if self.is_copying && self.sink.allowance() >= 2 * SCAN_BYTES_MAX && !has_keys_to_fetch(&frames) {
            self.asked_ahead = Some(self.ask(connection)?);
        }
        let status = self.apply(&frames, asked, connection)?;
        self.frames = frames;

        let is_copying = self.is_copying && status.is_copying && !self.sink.is_full();
        if !is_copying || self.sink.has_changes_away() {
            self.sink.flush()?;
        }
        let warming = self.sink.warming();
        warming.note_current_at(asked.micros.saturating_sub(status.lag_micros));
        warming.source_items.store(status.items, Relaxed);
        if mem::replace(&mut self.is_copying, is_copying) && !is_copying {
            warming.advance_fill(FillState::Following);
            let extent = if self.sink.is_full() { "until the cache was full" } else { "in all" };
            log::info!("peer fill: copied {} {extent}; following the source", self.sink.summary());
        }
        let has_more =
            self.asked_ahead.is_some() || status.lag_micros > 0 || is_copying && scan_bytes == SCAN_BYTES_MAX;
        if has_more { self.sink.send() } else { self.sink.pause(INTERVAL) }
    }

    fn start_over(&mut self, connection: &mut Connection) -> io::Result<()> {
        self.sink.drop_filled_items(PrefixSet::everything());
        self.sink.warming().fill_restarts.fetch_add(1, Relaxed);
        self.is_copying = true;
        self.sink.warming().advance_fill(FillState::Copying);
        let now = self.sink.now();
        self.sink.warming().note_current_at(now.micros);
        match start(connection, self.sink)? {
            true => Ok(()),
            false => Err(io::Error::other("it can no longer be followed")),
        }
    }

    fn apply(&mut self, mut frames: &[u8], asked: Now, connection: &mut Connection) -> io::Result<Status> {
        let (feed::STATUS, status) = frame::take(&mut frames)? else { return Err(malformed("feed")) };
        let (status, mut deleted) = (Status::decode(status)?, PrefixSet::default());
        while frames.first() == Some(&feed::DELETED_PREFIX) {
            deleted.add(frame::take(&mut frames)?.1.into());
        }
        if deleted.count() > 0 {
            self.sink.drop_filled_items(deleted);
        }
        let (lead, mut fetches) = (i64::from(asked.seconds) - i64::from(status.second), Fetches::default());
        while !frames.is_empty() {
            let (kind, payload) = frame::take(&mut frames)?;
            let when_full =
                if matches!(kind, feed::COPY | feed::COPY_BY_KEY) { WhenFull::Skip } else { WhenFull::Evict };
            let is_key = (1..=KEY_BYTES_MAX).contains(&payload.len());
            match kind {
                feed::COPY | feed::CHANGE => {
                    let record = item::decode_record(payload).filter(|record| !record.item.on_flash);
                    let mut record = record.ok_or_else(|| malformed("item"))?;
                    item::shift_times(&mut record.item, lead, asked.seconds);
                    self.sink.add(record, when_full)?;
                }
                feed::COPY_BY_KEY | feed::CHANGE_BY_KEY if is_key && fetches.add(payload, when_full) => {}
                feed::COPY_BY_KEY | feed::CHANGE_BY_KEY | feed::REMOVAL if is_key => {
                    self.sink.remove(payload)?
                }
                _ => return Err(malformed("feed")),
            }
            if fetches.is_full() || frames.is_empty() {
                self.sink.fetch(mem::take(&mut fetches), connection)?;
            }
        }
        Ok(status)
    }
}

fn has_keys_to_fetch(mut frames: &[u8]) -> bool {
    iter::from_fn(|| frame::take(&mut frames).ok())
        .any(|(kind, _)| matches!(kind, feed::COPY_BY_KEY | feed::CHANGE_BY_KEY))
}
