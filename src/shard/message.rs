//! What a shard's inbox takes: new connections, commands that need every shard, and items from another server.

use std::sync::Arc;
use std::sync::mpsc::Sender;

use bytes::Bytes;

use super::context::AcceptedSocket;
use crate::base::prefix_set::PrefixSet;
use crate::observe::dump::Listing;
use crate::observe::followers::Follower;
use crate::observe::report::Report;
use crate::observe::watch::Watcher;
use crate::protocol::{ClientName, Group};
use crate::store::Body;

pub enum Message {
    Task(Requester, Task),
    /// For the broadcast with this number.
    Result(usize, TaskResult),
    Adopt(AcceptedSocket),
    /// Items will come from a peer, until the generation of flushes is another.
    BeginFill {
        flushes: u32,
    },
    Import(Import),
    /// Remove the copies from a peer that are under these prefixes.
    DropFilledItems(Arc<PrefixSet>, Sender<Imported>),
    /// The items that this many of the shard's waiting rounds have asked for are in.
    Moved(usize),
    /// No more items will come from another server.
    EndOfImports,
}

/// Items from another server, for one partition.
pub struct Import {
    pub entries: Vec<Entry>,
    /// The record of each entry, without the part of its value that is in a body.
    pub bytes: Vec<u8>,
    pub done: Sender<Imported>,
}

pub struct Entry {
    pub hash: u64,
    pub len: usize,
    pub body: Option<Body>,
    pub when_full: WhenFull,
}

/// What becomes of an item that arrives at a full cache.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WhenFull {
    /// It is left out.
    Skip,
    /// It is stored like any write.
    Evict,
    /// It is stored even without evictions.
    Overdraw,
}

#[derive(Clone, Copy, Default)]
pub struct Imported {
    pub stored: u64,
    /// There has been a flush, which holds for all that is still to come.
    pub was_flushed: bool,
    pub was_full: bool,
    /// Clients have written more keys than can be kept apart from copies.
    pub has_lost_track: bool,
}

impl Imported {
    pub fn merge(&mut self, other: Self) {
        self.stored += other.stored;
        self.was_flushed |= other.was_flushed;
        self.was_full |= other.was_full;
        self.has_lost_track |= other.has_lost_track;
    }
}

/// One partition's part of the answer to a follower.
pub struct FeedSlice {
    pub frames: Bytes,
    pub items: u64,
    /// The follower has now had every change before this time. `None` if it has missed some.
    pub current_micros: Option<u64>,
    pub is_copying: bool,
    pub was_flushed: bool,
}

#[derive(Clone)]
pub enum Task {
    /// Nothing: the result shows that the shard has started a turn since, and can enter its partition.
    Ping,
    /// Take up the present setting of `stats detail`.
    SwitchDetail,
    Watch(Arc<Watcher>),
    DeletePrefix(Arc<[u8]>),
    CloseClient(ClientName),
    ResetStats,
    Report(Group),
    List(Listing),
    OpenFeed(Arc<Follower>),
    /// With the bytes that the scan may take in all partitions together.
    Feed(Arc<Follower>, usize),
}

pub enum TaskResult {
    Done,
    /// The items or connections that are gone.
    Removed(u64),
    Report(Box<Report>),
    Listed(Listing, Vec<u8>),
    FeedSlice(FeedSlice),
}

pub enum Requester {
    Shard {
        shard: usize,
        broadcast: usize,
    },
    /// A thread that is not a shard. The channel is unbounded, so a slow one delays nobody.
    Outside(Sender<TaskResult>),
}
