//! The rounds that wait for items which the server's predecessor may still have.
//!
//! The predecessor gives each item up as it sends it, and no request runs here before its key has
//! either been found here or been asked for. So a key is in one process at a time, and nothing that
//! arrives is older than what a client has done to its key.

#![allow(clippy::vec_box, reason = "a round moves between lists at each step")]

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;
use std::sync::mpsc::Sender;

use super::round::Round;
use super::steps::Steps;
use super::visitor::{Attempt, Visitor};
use crate::base::operation::Key;
use crate::base::tenant::{self, STORED_KEY_BYTES_MAX, Tenant};
use crate::shard::context::Context;
use crate::transfer::formats::handover::put_key;
use crate::transfer::handover::Wanted;

pub struct Awaited {
    predecessor: Sender<Wanted>,
    next: Wanted,
    /// In the order of asking, which is that of the answers.
    rounds: VecDeque<Box<Round>>,
}

impl Awaited {
    pub fn new(shard: usize, predecessor: Sender<Wanted>) -> Self {
        Self { predecessor, next: Wanted { shard, rounds: 0, keys: Vec::new() }, rounds: VecDeque::new() }
    }

    /// Notes the keys of a round that are not known to be here. If there are any, `hold` must follow.
    #[cold]
    pub fn wants_any(
        &mut self,
        (steps, range): (&mut Steps, Range<usize>),
        (input, tenant): (&[u8], Option<Tenant>),
        visitor: &mut Visitor,
        cx: &mut Context,
    ) -> bool {
        let (len, buffer) = (self.next.keys.len(), &mut [0; STORED_KEY_BYTES_MAX]);
        for index in range {
            let target = steps.target(index);
            if !target.is_answer() {
                let bytes = tenant::stored_key(tenant, steps.get(index, input).0.key, buffer);
                let key = Key { bytes, hash: target.hash };
                let has_entered = visitor.enter(target.partition.into(), Attempt::Once, cx);
                if !has_entered || visitor.store().peek(key).is_none() {
                    put_key(&mut self.next.keys, key.bytes);
                }
            }
        }
        visitor.leave(cx);
        self.next.keys.len() > len
    }

    pub fn hold(&mut self, round: Box<Round>) {
        self.next.rounds += 1;
        self.rounds.push_back(round);
    }

    pub fn ask(&mut self) {
        if self.next.rounds > 0 {
            let none = Wanted { shard: self.next.shard, rounds: 0, keys: Vec::new() };
            // If nobody listens, the transfer has ended, and the shard is about to be told.
            _ = self.predecessor.send(mem::replace(&mut self.next, none));
        }
    }

    pub fn release(&mut self, rounds: usize) -> Vec<Box<Round>> {
        self.rounds.drain(..rounds.min(self.rounds.len())).collect()
    }
}
