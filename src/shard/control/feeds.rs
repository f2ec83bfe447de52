//! `replicate`, in one partition: the changes that a follower has not had, and a slice of a scan.
//!
//! A follower asks for each slice, so nothing piles up for a slow one but the keys in its journals.

use std::mem;
use std::ops::RangeInclusive;
use std::sync::{Arc, Weak};

use bytes::Bytes;

use crate::base::operation::Now;
use crate::formats::feed::{self, Status};
use crate::formats::frame;
use crate::observe::followers::Follower;
use crate::shard::message::FeedSlice;
use crate::store::{Portable, Store, Verdict};

/// What one request takes from all partitions together, and from each.
const SLICES_BYTES: usize = 1 << 20;
const SLICE_BYTES: RangeInclusive<usize> = 16 << 10..=512 << 10;
/// A scan lists this many tables of the index at a time, however few of their items it wants.
const TABLES_PER_SLICE: usize = 2;

/// The scan goes over the partition twice, so that a follower with less room gets the items that matter.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ScanPhase {
    InUse,
    Others,
    Over,
}

struct Feed {
    follower: Weak<Follower>,
    /// That of the flushes.
    generation: u32,
    started: u32,
    pass: ScanPhase,
    cursor: u64,
    /// The last slice of the scan. Its memory is used again once it has been sent.
    spare: Bytes,
}

#[derive(Default)]
pub struct Feeds(Vec<Feed>);

impl Feeds {
    pub fn open(&mut self, follower: &Arc<Follower>, store: &mut Store) {
        self.0.retain(|feed| feed.follower.strong_count() > 0);
        store.open_journal(follower.lease());
        let (follower, generation, started) =
            (Arc::downgrade(follower), store.generation(), store.now().seconds);
        self.0.push(Feed {
            follower,
            generation,
            started,
            pass: ScanPhase::InUse,
            cursor: 0,
            spare: Bytes::new(),
        });
    }

    /// `scan_bytes` is for all `shards` together.
    pub fn next(
        &mut self,
        follower: &Arc<Follower>,
        scan_bytes: usize,
        shards: usize,
        store: &mut Store,
    ) -> FeedSlice {
        let (lease, follower) = (follower.lease(), Arc::downgrade(follower));
        let feed =
            self.0.iter_mut().find(|feed| feed.follower.ptr_eq(&follower)).expect("it has been opened");
        let bytes_max = (SLICES_BYTES / shards).clamp(*SLICE_BYTES.start(), *SLICE_BYTES.end());
        let (mut frames, mut bytes) =
            (mem::take(&mut feed.spare).try_into_mut().map_or(Vec::new(), Vec::from), 0);
        frames.clear();
        let current_micros = store.take_changes(&lease, |key, item| {
            bytes += match item {
                Some((record, body)) => feed::put_item(&mut frames, true, &record, body),
                None => {
                    frame::put(&mut frames, feed::REMOVAL, key);
                    frame::HEAD_BYTES + key.len()
                }
            };
            bytes < bytes_max
        });
        // Changes go first, but cannot starve the scan.
        let scan_bytes_max = bytes_max.saturating_sub(bytes).max(bytes_max / 4);
        feed.scan(store, scan_bytes.div_ceil(shards).min(scan_bytes_max), &mut frames);
        let frames = Bytes::from(frames);
        if feed.pass != ScanPhase::Over && scan_bytes > 0 {
            feed.spare = frames.clone();
        }
        FeedSlice {
            frames,
            items: store.items() as u64,
            current_micros,
            is_copying: feed.pass != ScanPhase::Over,
            was_flushed: feed.generation != store.generation(),
        }
    }
}

impl Feed {
    fn wants(&self, record: &Portable) -> bool {
        let is_in_use = record.item.fetched && (record.used || record.protected);
        match self.pass {
            ScanPhase::InUse => is_in_use,
            // One that has been read since the start may have come into use behind the first pass.
            _ => !is_in_use || record.item.last_access >= self.started,
        }
    }

    fn scan(&mut self, store: &mut Store, bytes_max: usize, frames: &mut Vec<u8>) {
        let mut bytes = 0;
        for _ in 0..TABLES_PER_SLICE {
            if self.pass == ScanPhase::Over || bytes >= bytes_max {
                return;
            }
            let next = store.walk_whole(self.cursor, |record, body| {
                if self.wants(&record) {
                    bytes += feed::put_item(frames, false, &record, body);
                }
                if bytes < bytes_max { Verdict::Keep } else { Verdict::Enough }
            });
            self.cursor = next.unwrap_or(0);
            if next.is_none() {
                self.pass = if self.pass == ScanPhase::InUse { ScanPhase::Others } else { ScanPhase::Over };
            }
        }
    }
}

/// The answer to one `replicate next`, while the partitions' slices come in.
pub struct FeedReply {
    asked: Now,
    /// Taken before any slice, so that no slice has an item that one of these has deleted.
    prefixes: Vec<Arc<[u8]>>,
    slices: Vec<FeedSlice>,
}

impl FeedReply {
    pub const TOO_FAR_BEHIND: &str = "RESET the follower has fallen too far behind";

    pub fn new(prefixes: Vec<Arc<[u8]>>, asked: Now) -> Self {
        Self { asked, prefixes, slices: Vec::new() }
    }

    pub fn add(&mut self, slice: FeedSlice) {
        self.slices.push(slice);
    }

    /// An `Err` is the line that tells the follower to start over.
    pub fn finish(self) -> Result<Vec<Bytes>, &'static str> {
        let Self { asked, prefixes, slices } = self;
        if slices.iter().any(|slice| slice.was_flushed) {
            return Err("RESET the source has been flushed");
        }
        let current_micros = slices.iter().map(|slice| slice.current_micros).min().flatten();
        let status = Status {
            second: asked.seconds,
            items: slices.iter().map(|slice| slice.items).sum(),
            lag_micros: asked.micros.saturating_sub(current_micros.ok_or(Self::TOO_FAR_BEHIND)?),
            is_copying: slices.iter().any(|slice| slice.is_copying),
        };
        let mut start = Vec::new();
        frame::put(&mut start, feed::STATUS, &status.encode());
        prefixes.iter().for_each(|prefix| frame::put(&mut start, feed::DELETED_PREFIX, prefix));
        let line = format!(
            "FEED {}\r\n",
            start.len() + slices.iter().map(|slice| slice.frames.len()).sum::<usize>()
        );
        let frames = slices.into_iter().map(|slice| slice.frames);
        Ok([[line.as_bytes(), &start].concat().into()]
            .into_iter()
            .chain(frames)
            .chain(["\r\n".into()])
            .collect())
    }
}
