//! What passes between shards apart from requests: new connections, and commands that need every shard.

use std::sync::Arc;
use std::sync::mpsc::Sender;

use super::context::Arrival;
use crate::observe::dump::Listing;
use crate::observe::report::Report;
use crate::observe::watch::Watcher;
use crate::protocol::{ClientName, Group};
use crate::store::Body;

pub enum Message {
    Task(Requester, Task),
    /// For the broadcast with this number.
    Result(usize, TaskResult),
    Adopt(Arrival),
    Import(Import),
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
    /// They are stored even if there is no room.
    pub overdraws: bool,
    pub done: Sender<Imported>,
}

pub struct Entry {
    pub hash: u64,
    pub len: usize,
    pub body: Option<Body>,
}

#[derive(Clone, Copy, Default)]
pub struct Imported {
    pub stored: u64,
    /// There has been a flush, which holds for all that is still to come.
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
}

pub enum TaskResult {
    Done,
    /// The items or connections that are gone.
    Removed(u64),
    Report(Box<Report>),
    Listed(Listing, Vec<u8>),
}

pub enum Requester {
    Shard {
        shard: usize,
        broadcast: usize,
    },
    /// A thread that is not a shard. The channel is unbounded, so a slow one delays nobody.
    Outside(Sender<TaskResult>),
}
