//! A thread that exists before its work does, for work that comes when the start may no longer fail.

use std::io;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

/// If it is dropped before `start`, the thread ends quietly.
pub struct ReadyThread(JoinHandle<()>, mpsc::Sender<Box<dyn FnOnce() + Send>>);

impl ReadyThread {
    pub fn spawn(name: &str) -> io::Result<Self> {
        let (start, started) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        let run = move || started.recv().map_or((), |work| work());
        Ok(Self(thread::Builder::new().name(name.into()).spawn(run)?, start))
    }

    pub fn start(self, work: impl FnOnce() + Send + 'static) -> JoinHandle<()> {
        self.1.send(Box::new(work)).expect("it waits for this");
        self.0
    }
}
