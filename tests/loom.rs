//! The lock-free modules under every interleaving and every stale read that loom can produce.
//!
//! These are the product's own source files, built against loom's atomics.

#![allow(dead_code, reason = "the models use a part of each module")]

#[path = "../src/store/memory/budget.rs"]
mod budget;
#[path = "../src/store/memory/flushes.rs"]
mod flushes;
#[path = "../src/sys/inbox.rs"]
mod inbox;
#[path = "../src/sys/latch.rs"]
mod latch;
#[path = "../src/sys/preemption.rs"]
mod preemption;
#[path = "../src/store/flash/references.rs"]
mod references;
#[path = "../src/sys/slot.rs"]
mod slot;
#[path = "../src/store/memory/transit.rs"]
mod transit;

use std::sync::Arc;

use loom::cell::Cell;
use loom::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use loom::sync::{self, mpsc};
use loom::{model, thread};

use budget::{Budget, HAS_NOTHING, HAS_WASTE};
use flushes::Flushes;
use inbox::{Envelope, Inbox};
use latch::Latch;
use references::{PIN, References};
use slot::Slot;
use transit::{Permit, Transit};

/// Runs `work` on another thread while this one goes on.
fn beside<S: 'static, T: 'static>(
    shared: &Arc<S>,
    work: impl FnOnce(&S) -> T + 'static,
) -> thread::JoinHandle<T> {
    let shared = Arc::clone(shared);
    thread::spawn(move || work(&shared))
}

/// loom fails a model in which the cell is read without this write having been published.
fn envelope(number: u32) -> Envelope<Cell<u32>> {
    let envelope = Envelope::new(Cell::new(0));
    envelope.set(number);
    envelope
}

fn read(inbox: &Inbox<Cell<u32>>) -> impl Iterator<Item = u32> {
    inbox.collect().map(|envelope| envelope.get())
}

#[test]
fn letters_arrive_once_whole_and_in_each_senders_order() {
    model(|| {
        let inbox = Arc::new(Inbox::default());
        let first = beside(&inbox, |inbox| inbox.post(envelope(1)) | inbox.post(envelope(2)));
        let second = beside(&inbox, |inbox| inbox.post(envelope(9)));
        let mut numbers: Vec<_> = read(&inbox).collect();
        assert!(!first.join().unwrap() && !second.join().unwrap(), "an owner that is awake was woken");
        numbers.extend(read(&inbox));
        assert!(matches!(numbers[..], [9, 1, 2] | [1, 9, 2] | [1, 2, 9]), "{numbers:?}");
    });
}

/// A lost wake-up shows as a deadlock.
#[test]
fn a_sleeping_owner_is_woken_exactly_once() {
    let mut bounded = model::Builder::new();
    // Without a bound this one is slow. `LOOM_MAX_PREEMPTIONS` sets another.
    bounded.preemption_bound.get_or_insert(3);
    bounded.check(|| {
        let (inbox, (wake, sleep)) = (Arc::new(Inbox::default()), mpsc::channel());
        let senders = [1, 2].map(|number| {
            let wake = wake.clone();
            beside(&inbox, move |inbox| inbox.post(envelope(number)).then(|| wake.send(()).unwrap()))
        });
        let (mut sum, mut sleeps) = (0, 0);
        while sum < 3 {
            if inbox.try_sleep() {
                sleep.recv().unwrap();
                sleeps += 1;
            }
            sum += read(&inbox).sum::<u32>();
        }
        let wakes = senders.into_iter().filter_map(|sender| sender.join().unwrap()).count();
        assert_eq!((sum, wakes), (3, sleeps));
    });
}

#[test]
fn an_owner_that_woke_by_itself_misses_no_letter_when_it_sleeps_again() {
    model(|| {
        let inbox = Arc::new(Inbox::default());
        assert!(inbox.try_sleep());
        let sender = beside(&inbox, |inbox| inbox.post(envelope(1)));
        let has_read = read(&inbox).count() == 1;
        let is_asleep = inbox.try_sleep();
        let is_woken = sender.join().unwrap();
        assert!(has_read || !is_asleep || is_woken);
        assert_eq!(inbox.has_mail(), !has_read);
    });
}

#[test]
fn a_nudge_is_not_lost_and_publishes_what_came_before_it() {
    model(|| {
        let (inboxes, (wake, sleep)) = (Arc::new([Inbox::default(), Inbox::default()]), mpsc::channel());
        let sender = beside(&inboxes, move |[inbox, returns]| {
            _ = returns.post(envelope(1));
            inbox.nudge().then(|| wake.send(()).unwrap());
        });
        let [inbox, returns] = &*inboxes;
        while read(inbox).chain(std::iter::once_with(|| read(returns).sum())).sum::<u32>() == 0 {
            if inbox.try_sleep() {
                sleep.recv().unwrap();
            }
        }
        sender.join().unwrap();
    });
}

/// A latch over a sum, and its channel, used as `shard/route` uses them.
struct Partition {
    latch: Latch<Cell<u32>>,
    channel: Inbox<Cell<u32>>,
}

impl Partition {
    fn new() -> Arc<Self> {
        Arc::new(Self { latch: Latch::new(Cell::new(0)), channel: Inbox::default() })
    }

    /// Adds `number` if the latch is free. Then it does the pending of leaving, but for waking the owner.
    fn visit(&self, mut number: u32) -> Option<bool> {
        let mut wakes_owner = None;
        while let Some(mut sum) = self.latch.try_enter() {
            let mail = if sum.take_mail() { read(&self.channel).sum() } else { 0 };
            sum.set(sum.get() + std::mem::take(&mut number) + mail);
            let pending = sum.release();
            wakes_owner = Some(pending.wakes_owner);
            if !pending.has_mail {
                break;
            }
        }
        wakes_owner
    }

    fn add(&self, number: u32) {
        if self.visit(number).is_none() {
            _ = self.channel.post(envelope(number));
            self.latch.announce_mail();
            self.visit(0);
        }
    }
}

#[test]
fn each_request_runs_once_by_visit_or_by_channel_with_no_help_from_the_owner() {
    let mut bounded = model::Builder::new();
    bounded.preemption_bound.get_or_insert(3);
    bounded.check(|| {
        let partition = Partition::new();
        let others = [1, 10].map(|number| beside(&partition, move |partition| partition.add(number)));
        partition.add(100);
        others.into_iter().for_each(|other| other.join().unwrap());
        assert_eq!(partition.latch.try_enter().unwrap().get(), 111);
    });
}

/// A lost wake-up shows as a deadlock.
#[test]
fn an_owner_that_reserves_its_partition_is_woken_and_goes_before_every_visitor() {
    model(|| {
        let (partition, inbox) = (Partition::new(), Arc::new(Inbox::<Cell<u32>>::default()));
        let ((wake, sleep), owners_inbox) = (mpsc::channel(), Arc::clone(&inbox));
        let visitor = beside(&partition, move |partition| {
            for _ in 0..2 {
                if partition.visit(1) == Some(true) && owners_inbox.nudge() {
                    wake.send(()).unwrap();
                }
            }
        });
        if partition.latch.try_enter_first(true).is_none() {
            if inbox.try_sleep() {
                sleep.recv().unwrap();
            }
            read(&inbox).count();
            assert!(partition.latch.try_enter_first(true).is_some(), "the owner is kept out a second time");
        }
        visitor.join().unwrap();
    });
}

#[test]
fn two_shards_cannot_both_take_the_last_of_the_budget() {
    model(|| {
        let budget = Arc::new(Budget::new(100, 2));
        let other = beside(&budget, |budget| budget.try_charge(60));
        assert_ne!(budget.try_charge(60), other.join().unwrap());
        assert_eq!(budget.used(), 60);
    });
}

#[test]
fn a_lowered_limit_holds_once_it_has_been_reached() {
    model(|| {
        let budget = Arc::new(Budget::new(6400, 2));
        budget.charge(6000);
        let other = beside(&budget, |budget| budget.refund(3000));
        budget.set_limit(640);
        other.join().unwrap();
        budget.refund(2500);
        assert!(!budget.try_charge(141) && budget.try_charge(140));
    });
}

#[test]
fn waste_is_known_for_as_long_as_a_shard_has_some() {
    model(|| {
        let budget = Arc::new(Budget::new(100, 2));
        let other = beside(&budget, |budget| {
            budget.publish(1, HAS_NOTHING, HAS_WASTE);
            budget.publish(1, HAS_WASTE, 7);
        });
        budget.publish(0, HAS_NOTHING, HAS_WASTE);
        assert!(budget.has_waste());
        budget.publish(0, HAS_WASTE, 9);
        other.join().unwrap();
        assert_eq!((budget.has_waste(), budget.first_to_give(0)), (false, (7, 1)));
    });
}

#[test]
fn exactly_one_of_two_transfers_gets_the_last_room_or_a_permit() {
    for take in [
        |transit: &Transit| transit.try_take(60, 100),
        |transit: &Transit| transit.try_take_permit(Permit::Any),
    ] {
        model(move || {
            let transit = Arc::new(Transit::default());
            let other = beside(&transit, take);
            assert_ne!(take(&transit), other.join().unwrap());
        });
    }
}

#[test]
fn transfers_that_have_ended_leave_nothing_charged() {
    model(|| {
        let transfer = |transit: &Transit| {
            transit.add_orphan(30);
            if transit.try_take(40, 100) {
                transit.give_back(40);
            }
            transit.remove_orphan(30);
        };
        let transit = Arc::new(Transit::default());
        let other = beside(&transit, transfer);
        transfer(&transit);
        other.join().unwrap();
        assert_eq!(transit.bytes(), 0);
    });
}

/// The memory of a slot whose content is two equal words.
struct SlotMemory(AtomicU64, [AtomicU64; 2 * slot::BUFFERS]);

impl SlotMemory {
    /// loom applies sequential consistency only between accesses that have it, which creation lacks.
    fn holding(number: u8) -> Arc<Self> {
        let memory = Self(AtomicU64::new(0), std::array::from_fn(|_| AtomicU64::new(0)));
        memory.write(number);
        Arc::new(memory)
    }

    fn slot(&self) -> Slot<'_> {
        Slot::new(&self.0, &self.1, 2)
    }

    fn write(&self, number: u8) {
        self.slot().write([&[number; 16][..]]);
    }

    /// Versions count from one, as the numbers do.
    fn read(&self) -> Option<u8> {
        let mut copy = [[0; 8]; 2];
        let version = self.slot().read(&mut copy)? as u8;
        assert_eq!(copy, [[version; 8]; 2], "a torn value, or that of another version");
        Some(version)
    }
}

#[test]
fn a_slot_is_never_read_torn_though_the_writer_comes_round_to_its_buffer() {
    model(|| {
        let memory = SlotMemory::holding(1);
        let reader = beside(&memory, SlotMemory::read);
        (2..=1 + slot::BUFFERS as u8).for_each(|number| memory.write(number));
        reader.join().unwrap();
    });
}

#[test]
fn one_write_keeps_no_reader_of_a_slot_from_its_answer() {
    model(|| {
        let memory = SlotMemory::holding(1);
        let writer = beside(&memory, |memory| memory.write(2));
        let (first, second) = (memory.read().unwrap(), memory.read().unwrap());
        assert!(first <= second, "a reader went back in time");
        writer.join().unwrap();
    });
}

/// The acknowledgement travels by a relaxed flag: the network orders nothing in the memory model.
#[test]
fn no_old_value_is_read_from_a_slot_after_a_change_has_been_acknowledged() {
    for after in [Some(2), None] {
        model(move || {
            let (memory, network) = (SlotMemory::holding(1), Arc::new(AtomicBool::new(false)));
            let acknowledgement = Arc::clone(&network);
            let reader = beside(&memory, move |memory| {
                let is_acknowledged = acknowledgement.load(Relaxed);
                assert!(memory.read() == after || !is_acknowledged, "an old value was read");
            });
            after.map_or_else(|| memory.slot().write([]), |number| memory.write(number));
            network.store(true, Relaxed);
            reader.join().unwrap();
        });
    }
}

#[test]
fn a_flush_is_not_lost_when_a_later_clock_finds_the_pending_one_due() {
    model(|| {
        let flushes = Arc::new(Flushes::default());
        flushes.request(11, 5);
        let ahead = beside(&flushes, |flushes| flushes.read(11).generation());
        // This thread's clock is a second behind. It replaces the pending flush, and then flushes at once.
        flushes.request(20, 10);
        let seen_ahead = ahead.join().unwrap();
        flushes.request(0, 10);
        assert_eq!(flushes.read(10).generation(), seen_ahead + 1);
    });
}

/// A read, the removal of its stub and the writer of a batch let go in any order. loom fails the model if the
/// extent is written again while the read or the batch may still be at it.
#[test]
#[allow(clippy::arc_with_non_send_sync, reason = "loom checks the accesses to its cells")]
fn an_extent_is_freed_once_and_only_after_its_last_pin() {
    const VALUE_BYTES: u64 = 600;
    let let_go = |(references, blocks): &(References, [Cell<u32>; 2]), held| {
        let is_last = references.release(held) == 0;
        if is_last {
            references.open();
            blocks.iter().for_each(|block| block.set(9));
        }
        u32::from(is_last)
    };
    model(move || {
        let extent = Arc::new((References::default(), [Cell::new(1), Cell::new(0)]));
        extent.0.open();
        extent.0.hold(VALUE_BYTES);
        let writer = beside(&extent, move |extent| {
            extent.1[1].set(2);
            let_go(extent, PIN)
        });
        extent.0.hold(PIN);
        let reader = beside(&extent, move |extent| {
            assert_eq!(extent.1[0].get(), 1, "the value was overwritten under its read");
            let_go(extent, PIN)
        });
        assert_eq!(let_go(&extent, VALUE_BYTES) + reader.join().unwrap() + writer.join().unwrap(), 1);
    });
}
