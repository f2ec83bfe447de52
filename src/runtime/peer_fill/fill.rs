//! The thread of a fill, from its first connection to the log line that says why it has ended.

use std::io::{self, ErrorKind};
use std::sync::{Arc, mpsc};
use std::thread;

use super::sink::Sink;
use super::source::Source;
use super::{dump, feed};
use crate::base::prefix_set::PrefixSet;
use crate::config::Failure;
use crate::observe::warming::FillState;
use crate::runtime::clock::Clock;
use crate::runtime::worker::WorkerGroup;
use crate::shard::Message;

/// If it is dropped before `begin`, the thread ends quietly.
pub struct Fill {
    context: Arc<WorkerGroup>,
    begin: mpsc::Sender<()>,
}

impl Fill {
    pub fn spawn(source: Source, context: &Arc<WorkerGroup>, clock: Clock) -> Result<Self, Failure> {
        let settings = context.shared().config.warm_from.clone().expect("it has a source");
        let ((begin, begun), sink) = (mpsc::channel(), Sink::new(context, clock, settings.bytes_per_second));
        let run = move || begun.recv().map_or((), |()| run(&source, &settings.to_string(), sink));
        let thread = thread::Builder::new().name("peer-fill".into()).spawn(run);
        thread
            .map_err(|error| Failure::system(format!("cannot start the thread of --warm-from: {error}")))?;
        Ok(Self { context: Arc::clone(context), begin })
    }

    /// Call it before the shards start, so that no write of a client goes unnoted.
    pub fn begin(self) {
        let shared = self.context.shared();
        shared.warming.advance_fill(FillState::Copying);
        for shard in 0..shared.shards() {
            let mut store = shared.idle_store(shard);
            store.track_writes(true);
            self.context.post(shard, Message::BeginFill { flushes: store.generation() });
        }
        self.begin.send(()).expect("it waits for this");
    }
}

fn run(source: &Source, name: &str, mut sink: Sink) {
    let outcome = fill(source, name, &mut sink);
    let (summary, was_following) = (sink.summary(), sink.warming().fill_state() == FillState::Following);
    let state = match outcome {
        Ok(()) => {
            let extent = if sink.is_full() { "until the cache was full" } else { "in all" };
            log::info!("peer fill: copied {summary} {extent}; later changes on {name} do not come here");
            FillState::Done
        }
        Err(reason) if reason.kind() == ErrorKind::Interrupted => {
            log::info!("peer fill from {name} has ended after {summary}: {reason}");
            FillState::Stopped
        }
        Err(error) if error.kind() == ErrorKind::InvalidData => {
            sink.drop_filled_items(PrefixSet::everything());
            log::error!("peer fill from {name} has failed, and any copies are dropped: {error}");
            FillState::Failed
        }
        Err(error) if was_following => {
            log::warn!("peer fill: no longer following {name}, and keeping the copies: {error}");
            FillState::SourceGone
        }
        Err(error) => {
            log::error!("peer fill from {name} has failed after {summary}: {error}");
            FillState::Failed
        }
    };
    sink.end();
    sink.warming().advance_fill(state);
}

fn fill(source: &Source, name: &str, sink: &mut Sink) -> io::Result<()> {
    let mut connection = source.connect()?;
    if feed::start(&mut connection, sink)? {
        log::info!("peer fill: copying from {name}, and following its changes");
        return Err(feed::follow(connection, sink));
    }
    log::info!("peer fill: copying from {name}, which cannot be followed");
    dump::copy(source, connection, sink)
}
