//! The tenants file that is in service, for all shards.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, PoisonError, RwLock};

use crate::access::{Directory, Entrance, Grant, TenantState};
use crate::base::tenant::Tenant;
use crate::config::{Config, Listen, TenantsFile};
use crate::store::Pool;

pub struct Tenancy {
    pool: Arc<Pool>,
    /// `-D`, with which each tenant begins.
    records_detail: bool,
    /// Written only to swap the pointer.
    current: RwLock<Arc<Directory>>,
    version: AtomicU64,
}

impl Tenancy {
    /// `None` if the pool has no tenants. Until `install` there is only `default`.
    pub fn new(pool: &Arc<Pool>, config: &Config) -> Option<Arc<Self>> {
        pool.tenants()?;
        let records_detail = config.prefix_delimiter.is_some();
        let default = TenantState::new(Tenant::DEFAULT, Tenant::DEFAULT_NAME, records_detail);
        let directory =
            Directory { tenants: [(Tenant::DEFAULT, default.into())].into(), ..Directory::default() };
        let (pool, current) = (Arc::clone(pool), RwLock::new(Arc::new(directory)));
        Some(Arc::new(Self { pool, records_detail, current, version: AtomicU64::new(0) }))
    }

    /// One thread calls it. `sockets` are those that have been bound for tenants, each with its entry.
    pub fn install(&self, file: &TenantsFile, sockets: &[(Entrance, Listen)]) {
        let quotas: Vec<_> = file.tenants.iter().map(|tenant| (&tenant.name[..], tenant.quota)).collect();
        let numbers = self.pool.tenants().expect("`new` has checked").configure(&quotas);
        let (old, mut new) =
            (self.directory(), Directory { realm: file.realm.clone(), ..Directory::default() });
        for (settings, &number) in file.tenants.iter().zip(&numbers) {
            let kept = old.tenants.get(&number).filter(|state| *state.name == settings.name).cloned();
            let state =
                kept.unwrap_or_else(|| TenantState::new(number, &settings.name, self.records_detail).into());
            state.limit_connections(settings.connections_max);
            new.tenants.insert(number, state);
        }
        for (name, &(place, role)) in &file.users {
            new.users.insert(name.clone(), Grant { tenant: place.map(|place| numbers[place]), role });
        }
        for (entrance, entry) in sockets {
            let place =
                file.tenants.iter().position(|tenant| tenant.listen.iter().any(|it| it.entry == *entry));
            new.entrances.insert(*entrance, place.map(|place| numbers[place]));
        }
        *self.current.write().unwrap_or_else(PoisonError::into_inner) = Arc::new(new);
        // After the swap, so that whoever sees the new version finds the new directory.
        self.version.fetch_add(1, Release);
    }

    /// Changes with each `install`.
    #[inline]
    pub fn version(&self) -> u64 {
        self.version.load(Acquire)
    }

    pub fn directory(&self) -> Arc<Directory> {
        Arc::clone(&self.current.read().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn memory_bytes(&self) -> usize {
        self.pool.budget.limit()
    }
}
