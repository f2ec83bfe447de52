//! The commands that concern the server rather than a key.

use std::net::SocketAddr;

use super::watch::Watch;
use crate::base::flash::Setting;
use crate::base::following::Opening;
use crate::base::operation::Ttl;
use crate::base::tenant::Tenant;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admin<'a> {
    Flush(Ttl),
    DeletePrefix(&'a [u8]),
    Stats(Group),
    ResetStats,
    /// `None` is an argument that is neither `on`, `off` nor `dump`.
    SwitchDetail(Option<bool>),
    /// `classes` has a bit for each size class, and a `limit` of zero is none.
    Dump {
        format: DumpFormat,
        classes: u64,
        limit: u32,
    },
    Watch(Watch<'a>),
    CloseClient(ClientName),
    /// `replicate start`, for a version that has a greeting.
    GreetFollower,
    /// `replicate open`, `rejoin` or `resume`, or `start` for version 1.
    OpenFeed(Opening),
    /// A follower's next requests are for this tenant's keys, or with `None` for those of its own.
    SwitchTenant(Option<Tenant>),
    /// `replicate next`
    Feed {
        scan_bytes: u32,
    },
    /// `warm_stop`
    StopFill,
    Verbosity(u32),
    MemoryLimit {
        mebibytes: u32,
    },
    /// `extstore`. `None` is a setting that has no effect.
    TuneFlash(Option<(Setting, u32)>),
    Shutdown {
        is_well_formed: bool,
    },
    RefreshCertificates,
    ListMechanisms,
    Login {
        user: &'a [u8],
        password: &'a [u8],
    },
}

/// A connection, as `stats clients` shows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientName {
    Address(SocketAddr),
    Descriptor(i32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Group {
    General,
    Settings,
    Items,
    Slabs,
    Sizes,
    Connections,
    Clients,
    /// `stats detail dump`
    Detail,
    /// `stats prefixes`
    Prefixes {
        depth: u8,
    },
    Latency,
    Shards,
    HotKeys,
    Mrc,
    Tenants,
    /// `stats extstore`
    Extents,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DumpFormat {
    Cachedump,
    Metadump,
    Mgdump,
}
