//! What the stats tell of the server as a whole, beside the shards' reports.

use std::sync::Arc;
use std::time::Duration;

use crate::access::Directory;
use crate::base::curve::Curve;
use crate::base::flash::FlashStatus;
use crate::base::operation::Now;
use crate::base::tenant::Tenant;
use crate::config::Config;
use crate::store::{Pool, Tenants};
use crate::transfer::warming::Warming;

/// What only the system can tell.
#[derive(Clone, Default)]
pub struct Process {
    pub pid: u32,
    pub user_time: Duration,
    pub system_time: Duration,
    /// Since 1970.
    pub wall_time: Duration,
    /// `None` without `/proc`.
    pub resident_bytes: Option<u64>,
    /// The earliest Unix time at which a certificate of the server's chain expires. `None` without TLS.
    pub certificate_expiry: Option<u64>,
    /// A password file, the tenants file or a certificate is unusable, so what was read before is in service.
    pub has_reload_failed: bool,
    pub io_driver: &'static str,
    pub registered_bytes: usize,
    /// Each listener's descriptor and name.
    pub listeners: Vec<(i32, String)>,
}

pub struct TenantFacts<'a> {
    pub directory: Arc<Directory>,
    pub registry: &'a Tenants,
    pub pool: &'a Pool,
}

pub struct ServerFacts<'a> {
    pub tenants: Option<TenantFacts<'a>>,
    pub config: &'a Config,
    pub process: Process,
    pub now: Now,
    pub shards: usize,
    pub connections: u32,
    pub is_accepting: bool,
    pub watchers: usize,
    /// The items that the start loaded from a saved cache.
    pub restored_items: u64,
    pub warming: &'a Warming,
    pub followers: usize,
    pub records_detail: bool,
    pub verbosity: u8,
    pub limit_bytes: usize,
    pub used_bytes: usize,
    pub transit_bytes: usize,
    /// Dictionaries, samples and contexts.
    pub compression_bytes: usize,
    pub training_time: Duration,
    pub curve: Curve,
    pub flash: Option<FlashStatus>,
}

impl ServerFacts<'_> {
    /// `None` without tenants.
    pub fn tenant_name(&self, tenant: Tenant) -> Option<&str> {
        Some(&self.tenants.as_ref()?.directory.tenants.get(&tenant)?.name)
    }
}
