//! Decides who a connection is: which tenant it is in, with which role, and whether it still is after a reload.

use std::collections::BTreeSet;
use std::mem;
use std::sync::Arc;

use super::connection::{Connection, Reply};
use super::history::ClientHistory;
use crate::access::{Accounts, Credentials, Directory, Entrance, Membership, Role, Seat};
use crate::base::tenant::Tenant;
use crate::observe::peer::Peer;
use crate::observe::tenant_counts::TenantEvent;
use crate::protocol::{Answer, Clearance, Dialect, Parser, Status, reply};
use crate::shard::context::{ConnectionId, Context};
use crate::shard::tenancy::Tenancy;

/// Why a connection cannot be in its tenant.
#[derive(Clone, Copy)]
pub enum Exclusion {
    /// The tenant has `max_connections`.
    Full,
    /// The socket was that of a tenant which has been removed.
    NoTenant,
}

impl Exclusion {
    pub fn line(self) -> &'static str {
        match self {
            Self::Full => "ERROR Too many open connections",
            Self::NoTenant => "ERROR No tenant has this address",
        }
    }
}

pub struct Gate {
    accounts: Option<Arc<Accounts>>,
    tenancy: Option<Arc<Tenancy>>,
    /// Whether there is either.
    is_guarded: bool,
    /// Of the two, as last seen.
    versions: [u64; 2],
    /// Some connections may not agree with those.
    needs_review: bool,
    directory: Option<Arc<Directory>>,
    /// The numbers of removed tenants, whose last connections may have left traces since.
    retired: BTreeSet<Tenant>,
    /// Those that have been retired or given out again since the last `take_news`.
    forgotten: Vec<Tenant>,
}

impl Gate {
    pub fn new(accounts: Option<Arc<Accounts>>, tenancy: Option<Arc<Tenancy>>) -> Self {
        let (is_guarded, directory) =
            (accounts.is_some() || tenancy.is_some(), tenancy.as_ref().map(|it| it.directory()));
        Self {
            accounts,
            tenancy,
            is_guarded,
            versions: [0; 2],
            needs_review: false,
            directory,
            retired: BTreeSet::new(),
            forgotten: Vec::new(),
        }
    }

    pub fn has_tenants(&self) -> bool {
        self.tenancy.is_some()
    }

    /// Keeps a new connection from running anything until it is admitted.
    pub fn bar(&self, peer: &mut Peer, parser: &mut Parser) {
        if self.has_tenants() {
            peer.role = Role::Stranger;
            parser.set_clearance(Clearance::Locked, false);
        }
    }

    /// Whether there has been a reload since the last call, so that each connection must be looked at.
    #[inline]
    pub fn take_news(&mut self, history: &mut ClientHistory, cx: &mut Context) -> bool {
        self.is_guarded && {
            self.follow(cx);
            if self.needs_review {
                self.forgotten.drain(..).for_each(|tenant| history.forget(tenant));
            }
            mem::take(&mut self.needs_review)
        }
    }

    #[inline]
    fn follow(&mut self, cx: &mut Context) {
        let accounts = self.accounts.as_ref().map_or(0, |accounts| accounts.version());
        let versions = [accounts, self.tenancy.as_ref().map_or(0, |tenancy| tenancy.version())];
        if mem::replace(&mut self.versions, versions) != versions {
            self.needs_review = true;
            self.take_directory(cx);
        }
    }

    #[cold]
    fn take_directory(&mut self, cx: &mut Context) {
        let Some((tenancy, directory)) = self.tenancy.as_ref().zip(self.directory.as_mut()) else { return };
        let old = mem::replace(directory, tenancy.directory());
        let first = self.forgotten.len();
        for (&number, state) in &old.tenants {
            if directory.tenants.get(&number).is_none_or(|new| !Arc::ptr_eq(new, state)) {
                self.retired.insert(number);
                self.forgotten.push(number);
            }
        }
        self.forgotten.extend(self.retired.extract_if(.., |number| directory.tenants.contains_key(number)));
        self.forgotten[first..].iter().for_each(|&number| cx.forget_tenant(number));
    }

    fn with_membership<T>(&self, peer: &Peer, work: impl FnOnce(Option<Membership>) -> T) -> Option<T> {
        let (directory, login) = (self.directory.as_ref()?, peer.login());
        let entrance = peer.listener.map_or(Entrance::Datagram(peer.descriptor), Entrance::Stream);
        let client =
            Credentials { entrance, login: login.as_deref(), certified_names: peer.certified_names() };
        Some(work(directory.identify(&client)))
    }

    /// Whether it is known well enough without a password.
    fn lets_in(&self, peer: &Peer, membership: &Membership) -> bool {
        let has_login = peer.login().is_some();
        self.accounts.is_none()
            || has_login
            || membership.has_own_entrance
            || membership.certified_name.is_some()
    }

    /// Puts a connection into the tenant that `peer` belongs to, unless it must log in first. One that
    /// `is_inherited` gets a place whatever the limit.
    pub fn admit(
        &mut self,
        (id, connection): (ConnectionId, &mut Connection),
        mut peer: Peer,
        is_inherited: bool,
        cx: &mut Context,
    ) -> Result<(), Exclusion> {
        self.follow(cx);
        let found = self.with_membership(&peer, |membership| {
            let it = membership.ok_or(Exclusion::NoTenant)?;
            let name = it.certified_name.filter(|_| peer.login().is_none()).map(str::to_owned);
            Ok(self.lets_in(&peer, &it).then(|| (Arc::clone(it.tenant), it.role, name)))
        });
        let (mut may_log_in, mut is_new) = (false, false);
        if let Some(found) = found {
            let Some((tenant, role, certified_name)) = found? else {
                cx.peers[id] = peer;
                return Ok(());
            };
            if peer.listener.is_some() && connection.tenant().is_none_or(|it| !Arc::ptr_eq(it, &tenant)) {
                let seat = if is_inherited { Some(Seat::take(&tenant)) } else { Seat::try_take(&tenant) };
                let event = if seat.is_some() { TenantEvent::Opened } else { TenantEvent::Rejected };
                cx.tenant_counters.add(tenant.number, event, 1);
                (connection.seat, is_new) = (Some(seat.ok_or(Exclusion::Full)?), true);
            }
            connection.catch_up(cx);
            connection.traffic.count_for(tenant.number);
            (peer.tenant, peer.role) = (tenant.number, role);
            if let Some(name) = certified_name {
                peer.go_by(&name);
            }
            may_log_in = self.accounts.is_some() && peer.login().is_none() && !is_inherited;
        } else if self.accounts.is_some() && peer.login().is_none() {
            return Ok(());
        }
        let clearance = if peer.role == Role::Reader { Clearance::ReadOnly } else { Clearance::Full };
        connection.input.set_clearance(clearance, may_log_in);
        if is_new {
            cx.observer.note_admission(&peer, cx.now);
        }
        cx.peers[id] = peer;
        Ok(())
    }

    /// For a user whose password is right.
    pub fn log_in(
        &mut self,
        (id, connection): (ConnectionId, &mut Connection),
        (user, dialect): (&[u8], &Dialect),
        cx: &mut Context,
    ) -> Reply {
        let mut peer = cx.peers[id].clone();
        peer.log_in(user);
        match self.admit((id, connection), peer, false, cx) {
            Ok(()) => {
                Reply::Whole(reply::answer_bytes(&Answer::line("STORED").with_body("Authenticated"), dialect))
            }
            Err(exclusion) => {
                let answer = Answer::line(exclusion.line()).with_status(Status::AuthFailure);
                Reply::Last(reply::answer_bytes(&answer.with_body(exclusion.line()), dialect))
            }
        }
    }

    /// Whether a reload has taken its account away, or has given it another tenant or role.
    pub fn is_revoked(&mut self, id: ConnectionId, connection: &Connection, cx: &mut Context) -> bool {
        self.follow(cx);
        let peer = &cx.peers[id];
        let is_unchanged = |membership: Option<Membership>| {
            membership.is_some_and(|it| {
                // The seat decides, because a follower reads the keys of one tenant after another.
                let is_same = |own| Arc::ptr_eq(own, it.tenant);
                connection.tenant().map_or(it.tenant.number == peer.tenant, is_same)
                    && it.role == peer.role
                    && self.lets_in(peer, &it)
            })
        };
        self.accounts.as_ref().zip(peer.login()).is_some_and(|(accounts, user)| !accounts.has_user(&user))
            || peer.role != Role::Stranger && self.with_membership(peer, is_unchanged) == Some(false)
    }
}
