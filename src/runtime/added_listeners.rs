//! Listens on the addresses that a reload adds to the tenants file.

use std::sync::Arc;

use super::startup;
use crate::access::Entrance;
use crate::config::Listen;
use crate::host::tenants_file::Binder;
use crate::net::{Listener, WorkerGroup};

pub struct AddedListeners {
    group: Arc<WorkerGroup>,
    /// Their clients wait in the backlog.
    bound: Vec<Listener>,
}

impl AddedListeners {
    pub fn new(group: &Arc<WorkerGroup>) -> Self {
        Self { group: Arc::clone(group), bound: Vec::new() }
    }
}

impl Binder for AddedListeners {
    fn bind(&mut self, entry: &Listen) -> Result<Vec<Entrance>, String> {
        let (shared, first) = (self.group.shared(), self.bound.len());
        let mut taken: Vec<_> = shared.host.describe().listeners.into_iter().map(|(_, name)| name).collect();
        let serving = taken.len();
        taken.extend(self.bound.iter().map(|listener| listener.name.clone()));
        self.bound.extend(startup::bind_added(entry, &shared.config, &taken).map_err(|it| it.message)?);
        Ok((serving + first..serving + self.bound.len()).map(Entrance::Stream).collect())
    }

    fn finish(&mut self, is_kept: bool) {
        for listener in self.bound.drain(..).filter(|_| is_kept) {
            log::info!("listening on {}", listener.name);
            self.group.add_listener(listener);
        }
    }
}
