//! The lock-free modules under every interleaving and every stale read that loom can produce.
//!
//! These are the product's own source files, built against loom's atomics.

#![allow(dead_code, reason = "the models use a part of each module")]

#[path = "../src/store/memory/budget.rs"]
mod budget;
#[path = "../src/sys/inbox.rs"]
mod inbox;
#[path = "../src/store/memory/stamps.rs"]
mod stamps;
#[path = "../src/store/memory/transit.rs"]
mod transit;

use std::sync::Arc;

use loom::cell::Cell;
use loom::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use loom::sync::{self, mpsc};
use loom::{model, thread};

use budget::{Budget, HAS_NOTHING, HAS_WASTE};
use inbox::{Inbox, Letter};
use stamps::Stamps;
use transit::Transit;

/// Runs `work` on another thread while this one goes on.
fn beside<S: 'static, T: 'static>(
    shared: &Arc<S>,
    work: impl FnOnce(&S) -> T + 'static,
) -> thread::JoinHandle<T> {
    let shared = Arc::clone(shared);
    thread::spawn(move || work(&shared))
}

/// loom fails a model in which the cell is read without this write having been published.
fn letter(number: u32) -> Letter<Cell<u32>> {
    let letter = Letter::new(Cell::new(0));
    letter.set(number);
    letter
}

fn read(inbox: &Inbox<Cell<u32>>) -> impl Iterator<Item = u32> {
    inbox.collect().map(|letter| letter.get())
}

#[test]
fn letters_arrive_once_whole_and_in_each_senders_order() {
    model(|| {
        let inbox = Arc::new(Inbox::default());
        let first = beside(&inbox, |inbox| inbox.post(letter(1)) | inbox.post(letter(2)));
        let second = beside(&inbox, |inbox| inbox.post(letter(9)));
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
        let (inbox, (bell, sleep)) = (Arc::new(Inbox::default()), mpsc::channel());
        let senders = [1, 2].map(|number| {
            let bell = bell.clone();
            beside(&inbox, move |inbox| inbox.post(letter(number)).then(|| bell.send(()).unwrap()))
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
        let sender = beside(&inbox, |inbox| inbox.post(letter(1)));
        let has_read = read(&inbox).count() == 1;
        let is_asleep = inbox.try_sleep();
        let is_woken = sender.join().unwrap();
        assert!(has_read || !is_asleep || is_woken);
        assert_eq!(inbox.has_mail(), !has_read);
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
        assert_eq!((budget.has_waste(), budget.first_to_give()), (false, (7, 1)));
    });
}

#[test]
fn exactly_one_of_two_transfers_is_admitted_where_both_do_not_fit() {
    for bytes in [60, 500] {
        model(move || {
            let transit = Arc::new(Transit::default());
            let other = beside(&transit, move |transit| transit.try_admit(bytes, 100));
            assert_ne!(transit.try_admit(bytes, 100), other.join().unwrap());
            assert_eq!(transit.bytes(), bytes);
        });
    }
}

#[test]
fn transfers_that_have_ended_leave_nothing_charged() {
    model(|| {
        let transfer = |transit: &Transit| {
            transit.add_orphan(30);
            if transit.try_admit(40, 100) {
                transit.leave(40);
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

const HASH: u64 = 1;

/// loom applies sequential consistency only between accesses that have it, which creation lacks.
fn stamps() -> Arc<Stamps> {
    let stamps = Stamps::new(2);
    stamps.revoke(HASH);
    Arc::new(stamps)
}

/// The acknowledgement travels by a relaxed flag: the network orders nothing in the memory model.
#[test]
fn no_copy_is_served_after_a_change_has_been_acknowledged() {
    model(move || {
        let (stamps, network) = (stamps(), Arc::new(AtomicBool::new(false)));
        let (lent_under, acknowledgement) = (stamps.read(HASH), Arc::clone(&network));
        let borrower = beside(&stamps, move |stamps| {
            let is_acknowledged = acknowledgement.load(Relaxed);
            assert!(!is_acknowledged || stamps.read(HASH) != lent_under, "a stale copy was served");
        });
        stamps.revoke(HASH);
        network.store(true, Relaxed);
        borrower.join().unwrap();
    });
}

#[test]
fn a_loan_that_is_overtaken_by_a_change_is_dead_on_arrival() {
    model(|| {
        let (stamps, inbox) = (stamps(), Arc::new(Inbox::default()));
        let acknowledged = Arc::new(AtomicU64::new(0));
        let (mail, network) = (Arc::clone(&inbox), Arc::clone(&acknowledged));
        let owner = beside(&stamps, move |stamps| {
            for version in 0..2 {
                _ = mail.post(Letter::new((version, stamps.read(HASH))));
                stamps.revoke(HASH);
                network.store(version + 1, Relaxed);
            }
        });
        for loan in inbox.collect() {
            let ((version, lent_under), newest) = (*loan, acknowledged.load(Relaxed));
            assert!(version >= newest || stamps.read(HASH) != lent_under, "a stale copy was served");
        }
        owner.join().unwrap();
    });
}
