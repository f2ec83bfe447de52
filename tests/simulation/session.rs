//! One client connection: it sends in pieces, reads in its own time, and ends in one of three ways.

use std::collections::VecDeque;

use fastrand::Rng;

use crate::cluster::{Client, Cluster};
use crate::ledger::{Ledger, Open, Subject};
use crate::model::Reply;
use crate::replies::{self, Fault};
use crate::requests::{Form, Requests};
use crate::scenario::{Dice, Scenario};
use crate::traffic::Composer;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Talking,
    /// It has composed a `quit`.
    Quitting,
    /// It shuts its side once all is sent, and reads on.
    Finishing,
    /// It has broken the connection, after the server had read this much.
    Reset {
        delivered: usize,
    },
}

pub struct Session {
    number: u32,
    seat: u32,
    client: Client,
    is_binary: bool,
    is_narrow: bool,
    stage: Stage,
    requests: Requests,
    /// How much of the stream came before `requests`, and how much of `requests` has been sent.
    offset: usize,
    sent: usize,
    open: VecDeque<Open>,
    received: Vec<u8>,
}

impl Session {
    pub fn new(number: u32, seat: u32, client: Client, is_binary: bool, is_narrow: bool) -> Self {
        let (requests, open, received) = Default::default();
        Self {
            number,
            seat,
            client,
            is_binary,
            is_narrow,
            stage: Stage::Talking,
            requests,
            offset: 0,
            sent: 0,
            open,
            received,
        }
    }

    pub fn composer<'a>(
        &'a mut self,
        scenario: &'a Scenario,
        random: &'a mut Rng,
        ledger: &'a mut Ledger,
    ) -> Composer<'a> {
        let Self { seat, is_binary, requests, offset, open, .. } = self;
        Composer {
            scenario,
            random,
            ledger,
            seat: *seat,
            is_binary: *is_binary,
            requests,
            offset: *offset,
            open,
        }
    }

    /// Now and then a pipeline starts before the last has been answered.
    pub fn is_ready_to_ask(&self, random: &mut Rng) -> bool {
        self.stage == Stage::Talking && (self.open.is_empty() || self.open.len() < 16 && random.one_in(8))
    }

    pub fn client(&self) -> Client {
        self.client
    }

    pub fn is_waiting(&self) -> bool {
        !self.open.is_empty() || self.stage != Stage::Talking
    }

    pub fn leave(&mut self, scenario: &Scenario, random: &mut Rng, ledger: &mut Ledger) {
        if self.stage == Stage::Talking {
            self.stage = random.among([Stage::Quitting, Stage::Finishing]);
            if self.stage == Stage::Quitting {
                self.composer(scenario, random, ledger).quit();
            }
        }
    }

    pub fn reset(&mut self, cluster: &mut Cluster) {
        if !matches!(self.stage, Stage::Reset { .. }) && !cluster.is_closed(self.client) {
            self.stage = Stage::Reset { delivered: self.offset + self.sent - cluster.reset(self.client) };
        }
    }

    /// Says whether it had anything to send.
    pub fn send(&mut self, cluster: &mut Cluster, random: &mut Rng) -> bool {
        if matches!(self.stage, Stage::Reset { .. }) || cluster.is_closed(self.client) {
            return false;
        }
        let unsent = &self.requests.bytes[self.sent..];
        let mut len = unsent.len();
        if self.is_narrow {
            len = len.min(random.up_to(128 << 10));
            cluster.narrow(self.client, random.up_to(256 << 10), 7 + random.up_to(16 << 10));
        }
        if len > 0 {
            cluster.send(self.client, &unsent[..len]);
            self.sent += len;
        }
        if self.sent == self.requests.bytes.len() {
            (self.offset, self.sent) = (self.offset + self.sent, 0);
            self.requests.bytes.clear();
            if self.stage == Stage::Finishing {
                cluster.shut(self.client);
            }
        }
        len > 0
    }

    /// Says whether anything had arrived.
    pub fn receive(&mut self, cluster: &mut Cluster, ledger: &mut Ledger) -> bool {
        let arrived = cluster.replies(self.client);
        if arrived.is_empty() {
            return false;
        }
        self.received.extend_from_slice(arrived);
        cluster.consume(self.client, arrived.len());
        let mut rest = &self.received[..];
        let excerpt = |rest: &[u8]| rest[..rest.len().min(200)].escape_ascii().to_string();
        while let Some(open) = self.open.front() {
            let key =
                if let Subject::Key(key) = open.subject { &ledger.keys[key as usize].name[..] } else { &[] };
            match replies::read(open.form, key, &open.action, rest) {
                Ok((reply, len)) => {
                    ledger.close(self.number, open, reply);
                    rest = &rest[len..];
                }
                Err(Fault::Incomplete) => break,
                Err(Fault::Unexpected) => {
                    panic!(
                        "reply out of order or malformed: {open:?} of {} got {}",
                        key.escape_ascii(),
                        excerpt(rest)
                    )
                }
            }
            self.open.pop_front();
        }
        assert!(rest.is_empty() || !self.open.is_empty(), "a reply to no request: {}", excerpt(rest));
        self.received.drain(..self.received.len() - rest.len());
        true
    }

    /// Once the server has closed the connection, settles what was left open and returns true.
    pub fn wind_up(&mut self, cluster: &mut Cluster, ledger: &mut Ledger) -> bool {
        if !cluster.is_closed(self.client) {
            return false;
        }
        self.receive(cluster, ledger);
        let is_answered = self.open.iter().all(|open| open.form == Form::Nothing);
        let delivered = match self.stage {
            // The server may drop a slow client in the very turn in which that resets.
            Stage::Reset { delivered } if !cluster.was_dropped(self.client) => delivered,
            Stage::Quitting | Stage::Finishing if is_answered => usize::MAX,
            _ => {
                ledger.unasked_closes += 1;
                0
            }
        };
        // What the server had read in full must have run, though nobody heard the reply.
        let last_delivered = self.open.iter().rfind(|open| open.end <= delivered).map(|open| open.end);
        for open in self.open.drain(..) {
            if matches!(open.subject, Subject::Prefix(_)) && Some(open.end) == last_delivered {
                ledger.close_detached(self.number, &open);
                continue;
            }
            ledger.close(
                self.number,
                &open,
                if open.end <= delivered { Reply::Unheard } else { Reply::InDoubt },
            );
        }
        true
    }

    pub fn describe(&self) -> String {
        format!("connection {} is {:?}, and awaits {:?}", self.number, self.stage, self.open.front())
    }
}
