//! Reads the file of `--tenants` at the start, and again when it changes.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::followed_files::FollowedFiles;
use crate::access::Entrance;
use crate::config::{Config, Failure, Listen, Surroundings, TenantsFile, Tls};
use crate::shard::Tenancy;

pub struct FollowedTenants {
    path: PathBuf,
    pub(super) followed: FollowedFiles,
    /// As it was at the start.
    first: TenantsFile,
    tls: Option<Tls>,
    /// Once the server runs.
    tenancy: Option<Arc<Tenancy>>,
    /// Those that it has bound for tenants.
    sockets: Vec<(Entrance, Listen)>,
    pub(super) has_failed: bool,
}

fn read(path: &Path, surroundings: Surroundings) -> Result<TenantsFile, String> {
    TenantsFile::parse(&fs::read(path).map_err(|error| error.to_string())?, surroundings)
}

impl FollowedTenants {
    pub(super) fn load(path: &Path, config: &Config, realm: Option<&str>) -> Result<Self, Failure> {
        let (followed, tls) = (FollowedFiles::new(vec![path.into()]), config.tls.clone());
        let surroundings =
            Surroundings { memory_bytes: config.memory_bytes, tls: tls.as_ref(), realm, bound: None };
        let first = read(path, surroundings)
            .map_err(|why| Failure::invalid(format!("cannot use the tenants file {path:?}: {why}")))?;
        Ok(Self {
            path: path.into(),
            followed,
            first,
            tls,
            tenancy: None,
            sockets: Vec::new(),
            has_failed: false,
        })
    }

    pub fn addresses(&self) -> Vec<Listen> {
        self.first.addresses()
    }

    pub fn put_in_service(&mut self, tenancy: &Arc<Tenancy>, sockets: Vec<(Entrance, Listen)>) {
        tenancy.install(&self.first, &sockets);
        (self.tenancy, self.sockets) = (Some(Arc::clone(tenancy)), sockets);
    }

    /// Returns the line for the log, or `None` if the file has not been read.
    pub(super) fn reload(&mut self) -> Option<Result<String, String>> {
        let (tenancy, path, bound) = (self.tenancy.as_ref()?, &self.path, self.addresses());
        let surroundings = Surroundings {
            memory_bytes: tenancy.memory_bytes(),
            tls: self.tls.as_ref(),
            realm: self.first.realm.as_deref(),
            bound: Some(&bound),
        };
        let file = self.followed.read(|| read(path, surroundings))?;
        self.has_failed = file.is_err();
        Some(match file {
            Ok(file) => {
                tenancy.install(&file, &self.sockets);
                Ok(format!("reloaded the tenants file {path:?}"))
            }
            Err(why) => Err(format!("keeping the old tenants: cannot use {path:?}: {why}")),
        })
    }
}
