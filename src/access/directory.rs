//! Which tenant a client is in, and with which role, as one version of the tenants file says.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::password_file::trim;
use super::role::Role;
use super::tenant_state::TenantState;
use crate::base::tenant::Tenant;

/// The socket through which a client has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Entrance {
    /// The listener with this number.
    Stream(usize),
    /// The UDP socket with this descriptor.
    Datagram(i32),
}

/// What the file says of a user. An admin need not be in any tenant's list.
#[derive(Clone, Copy)]
pub struct Grant {
    pub tenant: Option<Tenant>,
    pub role: Role,
}

/// All that is known of a client.
pub struct Credentials<'a> {
    pub entrance: Entrance,
    pub login: Option<&'a [u8]>,
    pub certified_names: &'a [String],
}

pub struct Membership<'a> {
    pub tenant: &'a Arc<TenantState>,
    pub role: Role,
    /// The first name of its certificate that the file knows.
    pub certified_name: Option<&'a str>,
    /// It has come through a tenant's own socket.
    pub has_own_entrance: bool,
}

#[derive(Default)]
pub struct Directory {
    /// The host's name, if accounts may be spelt with it or without.
    pub realm: Option<String>,
    pub tenants: BTreeMap<Tenant, Arc<TenantState>>,
    /// By `plain_name`.
    pub users: BTreeMap<Box<[u8]>, Grant>,
    /// `None` for a socket whose tenant has been removed.
    pub entrances: BTreeMap<Entrance, Option<Tenant>>,
}

/// The one name of all the spellings under which an account logs in.
pub fn plain_name<'a>(user: &'a [u8], realm: Option<&str>) -> &'a [u8] {
    let user = trim(user);
    realm.and_then(|realm| user.strip_suffix(realm.as_bytes())?.strip_suffix(b"@")).map_or(user, trim)
}

impl Directory {
    /// A login comes before a certificate, and that before the socket. `None` if the socket takes nobody.
    pub fn identify<'a>(&'a self, client: &Credentials<'a>) -> Option<Membership<'a>> {
        let entrance = match self.entrances.get(&client.entrance) {
            Some(&tenant) => Some(tenant?),
            None => None,
        };
        let grant = |name: &[u8]| self.users.get(plain_name(name, self.realm.as_deref()));
        let certified = client.certified_names.iter().find_map(|name| Some((name, grant(name.as_bytes())?)));
        let grant = client.login.and_then(grant).or(certified.map(|(_, grant)| grant));
        let tenant = grant.and_then(|grant| grant.tenant).or(entrance).unwrap_or(Tenant::DEFAULT);
        Some(Membership {
            tenant: &self.tenants[&tenant],
            role: grant.map_or(Role::Member, |grant| grant.role),
            certified_name: certified.map(|(name, _)| &name[..]),
            has_own_entrance: entrance.is_some(),
        })
    }
}
