//! The way from a thread that receives items to the shards that store them.

use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::task::Poll;
use std::thread;
use std::time::Duration;

use crate::base::operation::Now;
use crate::host::clock::Clock;
use crate::net::WorkerGroup;
use crate::shard::Message;
use crate::transfer::intake::{Delivery, Receipt};
use crate::transfer::link::Local;
use crate::transfer::sink::Sink;

pub fn sink(context: &Arc<WorkerGroup>, clock: Clock) -> Sink<'static> {
    let shared = context.shared();
    Sink::new(Importer { context: Arc::clone(context), clock }, &shared.pool, shared.config.item_bytes_max)
}

struct Importer {
    context: Arc<WorkerGroup>,
    clock: Clock,
}

impl Local for Importer {
    fn now(&mut self) -> Now {
        self.clock.now()
    }

    fn sleep_until(&mut self, micros: u64) -> Poll<()> {
        thread::sleep(Duration::from_micros(micros.saturating_sub(self.now().micros)));
        Poll::Ready(())
    }

    fn deliver(&mut self, shard: usize, delivery: Delivery) {
        self.context.post(shard, Message::Delivery(delivery));
    }

    fn receipt(&mut self, receipts: &Receiver<Receipt>) -> Poll<Receipt> {
        Poll::Ready(receipts.recv().expect("the sink has a sender"))
    }
}
