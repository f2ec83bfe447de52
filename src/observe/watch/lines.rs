//! What each line says after its `ts` and `gid`. Our own fields follow all of memcached's.

use std::fmt::{Display, from_fn};

use crate::base::classes::class_of;
use crate::base::holdings::Queue;
use crate::base::operation::{Item, Mode, NEVER, Now, Op, Outcome, Refusal};
use crate::base::removals::{Cause, Removal};
use crate::observe::escape::escape;
use crate::observe::peer::{CloseReason, Peer};
use crate::protocol::{Dialect, Options};
use crate::store::HEADER_BYTES;

/// A request that has run.
pub struct ObservedRequest<'a> {
    pub key: &'a [u8],
    pub options: &'a Options,
    pub outcome: &'a Outcome<'a>,
    pub peer: &'a Peer,
    pub now: Now,
}

fn client(peer: &Peer) -> impl Display {
    from_fn(|out| {
        write!(out, "peer={}", peer.origin())?;
        peer.user().map_or(Ok(()), |user| write!(out, " user={user}"))
    })
}

fn class_and_len(item: Option<Item>) -> (usize, u32) {
    item.map_or((0, 0), |item| (class_of(item.size), item.value_len))
}

fn command(options: &Options) -> &'static str {
    match options.op {
        Op::Get => "get",
        Op::Touch(_) => "touch",
        Op::Fetch(_) => "mg",
        Op::Inspect => "me",
        Op::Delete(_) if matches!(options.dialect, Dialect::Meta(_)) => "md",
        Op::Delete(_) => "delete",
        Op::Count(count) if count.down => "decr",
        Op::Count(_) => "incr",
        Op::Refuse(refused) if refused.removes => "set",
        Op::Refuse(_) => "na",
        Op::Write(write) => match write.mode {
            Mode::Set if write.compare.is_some() => "cas",
            Mode::Set => "set",
            Mode::Add => "add",
            Mode::Replace => "replace",
            Mode::Append => "append",
            Mode::Prepend => "prepend",
        },
    }
}

/// The lookup with which any request begins, and what the key held then.
pub fn item_get(access: &ObservedRequest, before: Option<Item>) -> impl Display {
    from_fn(move |out| {
        let ObservedRequest { key, options, peer, now, .. } = access;
        let live = before.filter(|item| item.expiry > now.seconds);
        let status = match (before, live) {
            (None, _) => "not_found",
            (_, None) => "expired",
            _ => "found",
        };
        let (key, (class, len), cfd) = (escape(key), class_and_len(live), peer.descriptor);
        write!(out, "type=item_get key={key} status={status} clsid={class} cfd={cfd} size={len} ")?;
        write!(out, "cmd={} {}", command(options), client(peer))
    })
}

/// `offered_len` is that of the value in the request, and `after` what the key holds now.
pub fn item_store(access: &ObservedRequest, offered_len: usize, after: Option<Item>) -> impl Display {
    from_fn(move |out| {
        let ObservedRequest { key, options, outcome, peer, now } = access;
        let status = match outcome {
            Outcome::Stored { .. } | Outcome::Counted { .. } => "stored",
            Outcome::Exists => "exists",
            Outcome::Missing => "not_found",
            Outcome::Refused(Refusal::TooLarge) => "too_large",
            Outcome::Refused(Refusal::NoMemory) => "no_memory",
            _ => "not_stored",
        };
        let (class, len, expiry) = match (after.filter(|_| status == "stored"), options.op) {
            (Some(item), _) => (class_of(item.size), item.value_len, item.expiry),
            (None, Op::Write(write)) => {
                let size = HEADER_BYTES + key.len() + offered_len;
                (class_of(size as u32), offered_len as u32, write.ttl.expiry(*now))
            }
            (None, Op::Refuse(refused)) => (0, refused.value_len, NEVER),
            (None, _) => (0, 0, NEVER),
        };
        // Zero is no expiry, so a value that has expired on arrival needs another number.
        let ttl = match expiry {
            NEVER => 0,
            past if past <= now.seconds => -1,
            expiry => i64::from(expiry - now.seconds),
        };
        write!(out, "type=item_store key={} status={status} cmd={} ", escape(key), command(options))?;
        write!(out, "ttl={ttl} clsid={class} cfd={} size={len} {}", peer.descriptor, client(peer))
    })
}

pub fn deleted(access: &ObservedRequest, before: Option<Item>) -> impl Display {
    from_fn(move |out| {
        let (ObservedRequest { key, options, peer, .. }, (class, len)) = (access, class_and_len(before));
        write!(out, "type=deleted key={} cmd={} clsid={class} size={len} ", escape(key), command(options))?;
        write!(out, "cfd={} {}", peer.descriptor, client(peer))
    })
}

pub fn flush_all(delay_seconds: u32, peer: &Peer) -> impl Display {
    from_fn(move |out| {
        write!(out, "type=flush_all delay={delay_seconds} cfd={} {}", peer.descriptor, client(peer))
    })
}

pub fn delete_prefix(prefix: &[u8], peer: &Peer) -> impl Display {
    from_fn(|out| {
        write!(out, "type=delete_prefix prefix={} cfd={} {}", escape(prefix), peer.descriptor, client(peer))
    })
}

pub fn removal(key: &[u8], removal: &Removal, now: Now) -> impl Display {
    from_fn(move |out| {
        let Item { expiry, last_access, size, value_len, fetched, .. } = removal.item;
        let (key, fetch, class) = (escape(key), if fetched { "yes" } else { "no" }, class_of(size));
        let idle = now.seconds.saturating_sub(last_access);
        let ttl = if expiry == NEVER { -1 } else { i64::from(expiry.saturating_sub(now.seconds)) };
        let (reason, queue) = match removal.cause {
            Cause::Unused(queue) => ("unused", queue),
            Cause::Forced(queue) => ("forced", queue),
            Cause::TenantFull(queue) => ("tenant_full", queue),
            Cause::FlashFull => ("flash_full", Queue::Cold),
            Cause::Spilled => {
                write!(out, "type=extwrite key={key} fetch={fetch} ttl={ttl} la={idle} clsid={class} ")?;
                return write!(out, "bucket=0 size={value_len}");
            }
            Cause::Expired => {
                return write!(
                    out,
                    "type=expired key={key} fetch={fetch} la={idle} clsid={class} size={value_len}"
                );
            }
        };
        write!(
            out,
            "type=eviction key={key} fetch={fetch} ttl={ttl} la={idle} clsid={class} size={value_len} "
        )?;
        write!(out, "reason={reason} queue={}", Queue::NAMES[queue as usize])
    })
}

/// A connection that has opened, or that has closed for a reason.
pub fn connection(peer: &Peer, closed: Option<CloseReason>) -> impl Display {
    from_fn(move |out| {
        out.write_str(if closed.is_some() { "type=conn_close" } else { "type=conn_new" })?;
        match peer.address {
            Some(address) => write!(out, " rip={} rport={} transport=tcp", address.ip(), address.port())?,
            None => out.write_str(" rip=unix rport=0 transport=local")?,
        }
        closed.map_or(Ok(()), |reason| write!(out, " reason={}", reason.name()))?;
        write!(out, " cfd={}", peer.descriptor)?;
        peer.user().map_or(Ok(()), |user| write!(out, " user={user}"))
    })
}
