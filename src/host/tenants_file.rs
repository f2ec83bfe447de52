//! Reads the file of `--tenants` at the start, and again when it changes.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::followed_files::FollowedFiles;
use crate::access::Entrance;
use crate::config::{Address, Config, Failure, Listen, Surroundings, TenantsFile, Tls};
use crate::shard::Tenancy;

/// Makes listeners while the server runs.
pub trait Binder: Send {
    /// Nobody is accepted there yet.
    fn bind(&mut self, entry: &Listen) -> Result<Vec<Entrance>, String>;
    /// Starts accepting on all that have been bound since the last call, or closes them.
    fn finish(&mut self, is_kept: bool);
}

pub struct FollowedTenants {
    path: PathBuf,
    pub(super) followed: FollowedFiles,
    /// As it was at the start.
    first: TenantsFile,
    tls: Option<Tls>,
    /// Once the server runs.
    server: Option<(Arc<Tenancy>, Box<dyn Binder>)>,
    /// Those that it has ever bound for tenants.
    sockets: Vec<(Entrance, Listen)>,
    pub(super) has_failed: bool,
}

fn read(path: &Path, surroundings: Surroundings) -> Result<TenantsFile, String> {
    TenantsFile::parse(&fs::read(path).map_err(|error| error.to_string())?, surroundings)
}

impl FollowedTenants {
    pub(super) fn load(path: &Path, config: &Config, realm: Option<&str>) -> Result<Self, Failure> {
        let (followed, tls) = (FollowedFiles::new(vec![path.into()]), config.tls.clone());
        let first = read(path, Surroundings { memory_bytes: config.memory_bytes, tls: tls.as_ref(), realm })
            .map_err(|why| Failure::invalid(format!("cannot use the tenants file {path:?}: {why}")))?;
        Ok(Self {
            path: path.into(),
            followed,
            first,
            tls,
            server: None,
            sockets: Vec::new(),
            has_failed: false,
        })
    }

    pub fn addresses(&self) -> Vec<Listen> {
        self.first.addresses().map(|address| address.entry.clone()).collect()
    }

    /// `sockets` are those of the `addresses`.
    pub fn put_in_service(
        &mut self,
        tenancy: &Arc<Tenancy>,
        sockets: Vec<(Entrance, Listen)>,
        binder: Box<dyn Binder>,
    ) {
        tenancy.install(&self.first, &sockets);
        (self.server, self.sockets) = (Some((Arc::clone(tenancy), binder)), sockets);
    }

    /// Returns the line for the log, or `None` if the file has not been read.
    pub(super) fn reload(&mut self) -> Option<Result<String, String>> {
        let ((tenancy, binder), path) = (self.server.as_mut()?, &self.path);
        let (memory_bytes, tls, realm) =
            (tenancy.memory_bytes(), self.tls.as_ref(), self.first.realm.as_deref());
        let file = self.followed.read(|| read(path, Surroundings { memory_bytes, tls, realm }))?;
        let outcome = file.and_then(|file| {
            let mut sockets = self.sockets.clone();
            for Address { entry, line } in file.addresses() {
                if !sockets.iter().any(|(_, bound)| bound == entry) {
                    let entrances = binder.bind(entry).map_err(|why| format!("line {line}: {why}"))?;
                    sockets.extend(entrances.into_iter().map(|entrance| (entrance, entry.clone())));
                }
            }
            tenancy.install(&file, &sockets);
            self.sockets = sockets;
            Ok(format!("reloaded the tenants file {path:?}"))
        });
        // Only now, or their first clients would be taken for the default tenant's.
        binder.finish(outcome.is_ok());
        self.has_failed = outcome.is_err();
        Some(outcome.map_err(|why| format!("keeping the old tenants: cannot use {path:?}: {why}")))
    }
}
