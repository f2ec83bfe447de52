//! What a shard's inbox takes: new connections, commands that need every shard, and items from another server.

use std::any::Any;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use super::client::Migrant;
use super::context::AcceptedSocket;
use crate::base::tenant::Tenant;
use crate::observe::dump::Listing;
use crate::observe::peer::Viewer;
use crate::observe::report::Report;
use crate::observe::watch::Watcher;
use crate::protocol::{ClientName, Group};
use crate::transfer::feed::{FeedRequest, FeedSlice, Subscription};
use crate::transfer::intake::Delivery;

pub enum Message {
    Task(Requester, Task),
    /// For the broadcast with this number.
    Result(usize, TaskResult),
    Adopt(AcceptedSocket),
    /// The server has a new listener.
    Listen,
    /// With what its driver had for it.
    Migrate(Box<Migrant>, Box<dyn Any + Send>),
    Delivery(Delivery),
}

#[derive(Clone)]
pub enum Task {
    /// Nothing: the result shows that the shard has started a turn since, and can enter its partition.
    Ping,
    /// Take up the tenant's present setting of `stats detail`.
    SwitchDetail(Tenant),
    Watch(Arc<Watcher>),
    DeletePrefix(Arc<[u8]>),
    CloseClient(ClientName, Viewer),
    ResetStats(Viewer),
    Report(Group, Viewer),
    List(Listing),
    OpenFeed(Arc<Subscription>),
    Feed(Arc<FeedRequest>),
    /// Nothing, once the fill has ended.
    AwaitEndOfFill,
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
