//! Stands between two servers, so that a test can hold their handover at any message.

use std::collections::VecDeque;
use std::io::Write;
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::Duration;

use shardcached::sys::descriptors;
use shardcached::transfer::formats::frame;
use shardcached::transfer::formats::handover::{ITEMS, LARGE_ITEM, MOVED, WANTED};

use crate::Site;
use crate::support::PATIENCE;

/// The successor's flags.
pub const THROUGH_RELAY: &str = "--handover relay";

const SLOW: Duration = Duration::from_millis(50);

#[derive(Default)]
struct State {
    /// The kind of message to hold, and how many of them to let through first.
    stop: Option<(u8, usize)>,
    is_holding: bool,
    pause_per_frame_of_items: Duration,
    to_successor: Vec<u8>,
}

#[derive(Clone)]
pub struct Relay(Arc<(Mutex<State>, Condvar)>);

impl Relay {
    pub fn holding(site: &Site, kind: u8, passed: usize) -> Self {
        // These two come only if a client is quicker than the items.
        let pause_per_frame_of_items = if [WANTED, MOVED].contains(&kind) { SLOW } else { Duration::ZERO };
        Self::start(site, State { stop: Some((kind, passed)), pause_per_frame_of_items, ..State::default() })
    }

    /// Items take long to move, until `hurry`.
    pub fn slow(site: &Site) -> Self {
        Self::start(site, State { pause_per_frame_of_items: SLOW, ..State::default() })
    }

    fn start(site: &Site, state: State) -> Self {
        let (listener, path) = (UnixListener::bind(site.path("relay")).unwrap(), site.path("handover"));
        let relay = Self(Arc::new((Mutex::new(state), Condvar::new())));
        let (own, relay_path) = (relay.clone(), site.path("relay"));
        thread::spawn(move || {
            let (new, old) = (listener.accept().unwrap().0, UnixStream::connect(path).unwrap());
            drop(listener);
            std::fs::remove_file(relay_path).unwrap();
            thread::scope(|scope| {
                scope.spawn(|| own.forward(&new, &old, false));
                own.forward(&old, &new, true);
            });
        });
        relay
    }

    pub fn await_hold(&self) {
        let held = self.0.1.wait_timeout_while(self.0.0.lock().unwrap(), PATIENCE, |state| !state.is_holding);
        assert!(held.unwrap().0.is_holding, "the message never came");
    }

    pub fn hurry(&self) {
        let mut state = self.0.0.lock().unwrap();
        (state.stop, state.pause_per_frame_of_items) = (None, Duration::ZERO);
        self.0.1.notify_all();
    }

    pub fn sent_to_successor(&self) -> Vec<u8> {
        self.0.0.lock().unwrap().to_successor.clone()
    }

    fn forward(&self, from: &UnixStream, mut to: &UnixStream, is_to_successor: bool) {
        let (mut bytes, mut sockets, mut buffer) = (Vec::new(), VecDeque::<OwnedFd>::new(), [0; 16 << 10]);
        while let Ok(len @ 1..) = descriptors::receive(from, &mut buffer, &mut sockets) {
            bytes.extend_from_slice(&buffer[..len]);
            while let Ok((kind, payload)) = frame::take(&mut &bytes[..]) {
                let message: Vec<_> = bytes.drain(..frame::HEAD_BYTES + payload.len()).collect();
                self.admit(kind, is_to_successor.then_some(&message));
                let raw: Vec<_> = sockets.iter().map(AsRawFd::as_raw_fd).collect();
                if descriptors::send(to, &message[..1], &raw)
                    .and_then(|_| to.write_all(&message[1..]))
                    .is_err()
                {
                    _ = from.shutdown(Shutdown::Read);
                }
                sockets.clear();
            }
        }
        _ = to.shutdown(Shutdown::Write);
    }

    fn admit(&self, kind: u8, to_successor: Option<&Vec<u8>>) {
        let mut state = self.0.0.lock().unwrap();
        state.to_successor.extend(to_successor.into_iter().flatten());
        match &mut state.stop {
            Some((stop, 0)) if *stop == kind => {
                state.is_holding = true;
                self.0.1.notify_all();
                state = self.0.1.wait_while(state, |state| state.stop.is_some()).unwrap();
            }
            Some((stop, passed)) if *stop == kind => *passed -= 1,
            _ => {}
        }
        let pause = state.pause_per_frame_of_items;
        drop(state);
        if kind == ITEMS || kind == LARGE_ITEM {
            thread::sleep(pause);
        }
    }
}
