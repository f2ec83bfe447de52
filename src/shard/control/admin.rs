//! Runs the commands that concern the server, on the shard that received them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::broadcasts::{Broadcasts, of_tenant};
use super::rights;
use crate::base::counters::Event;
use crate::base::operation::Now;
use crate::observe::audit::AuditedAction;
use crate::observe::dump::Listing;
use crate::observe::peer::Peer;
use crate::observe::report::Report;
use crate::observe::stats;
use crate::observe::tenant_counts::TenantEvent;
use crate::observe::watch::{Watcher, lines};
use crate::protocol::{Admin, Answer, Dialect, DumpFormat, Group, Status, Watch, reply};
use crate::shard::client::Reply;
use crate::shard::context::{ConnectionId, Context};
use crate::shard::message::Task;
use crate::shard::shared::Shared;
use crate::store::PARTITION_BYTES_MIN;

fn refusal(line: &'static str, status: Status) -> Answer {
    Answer::line(line).with_status(status)
}

pub fn administer(
    id: ConnectionId,
    command: Admin,
    dialect: Dialect,
    broadcasts: &mut Broadcasts,
    shared: &Shared,
    cx: &mut Context,
) -> Reply {
    let config = &shared.config;
    let (shard, tenant, tenants) = (broadcasts.shard(), cx.peers[id].tenant, shared.pool.tenants());
    let viewer = cx.peers[id].viewer();
    if let Some(answer) = rights::denial(&command, cx.peers[id].role) {
        cx.tenant_counters.add(tenant, TenantEvent::Denied, 1);
        return Reply::Whole(reply::answer_bytes(&answer, &dialect));
    }
    let mut broadcast = |task, answer, cx: &mut _| broadcasts.start(id, task, (answer, dialect), shared, cx);
    let answer = match command {
        Admin::Flush(delay) => {
            cx.counters.count(Event::Flush);
            tenants.inspect(|_| cx.tenant_counters.add(tenant, TenantEvent::Flush, 1));
            if config.flush_enabled {
                // A second early, as in memcached, so that nothing is readable once the delay is over.
                let at = if delay.0 == 0 { 0 } else { delay.expiry(cx.now).saturating_sub(1) };
                shared.pool.flush(Some(tenant), at, cx.now.seconds);
                // The fill goes on for the other tenants, and a new copy would undo this.
                tenants
                    .filter(|_| shared.warming.fill_state().is_active())
                    .inspect(|_| shared.warming.copies.note_write(true));
                let delay = if at > cx.now.seconds { at + 1 - cx.now.seconds } else { 0 };
                shared.audit.log(
                    AuditedAction::Flush,
                    &cx.peers[id],
                    format_args!("all items{} go in {delay} s", of_tenant(tenant, shared)),
                );
                cx.observer.note_purge(tenant, b"", cx.now, lines::flush_all(delay, &cx.peers[id]));
                Answer::OK
            } else {
                refusal("CLIENT_ERROR flush_all not allowed", Status::AuthFailure)
            }
        }
        Admin::DeletePrefix(_) if !config.flush_enabled => {
            Answer::line("CLIENT_ERROR delete_prefix not allowed")
        }
        Admin::DeletePrefix(prefix) => {
            cx.observer.note_purge(tenant, prefix, cx.now, lines::delete_prefix(prefix, &cx.peers[id]));
            let tag = tenants.map_or(Vec::new(), |_| tenant.tag().into());
            return broadcast(Task::DeletePrefix([&tag, prefix].concat().into()), Answer::OK, cx);
        }
        Admin::Watch(watch) => match open_watcher(&watch, shard, &cx.peers[id], shared, cx.now) {
            Ok(watcher) => return broadcast(Task::Watch(watcher), Answer::OK, cx),
            Err(line) => Answer::line(line),
        },
        Admin::CloseClient(_) if !config.flush_enabled => {
            Answer::line("CLIENT_ERROR close_client not allowed")
        }
        Admin::CloseClient(name) => return broadcast(Task::CloseClient(name, viewer), Answer::OK, cx),
        Admin::ResetStats => return broadcast(Task::ResetStats(viewer), Answer::line("RESET"), cx),
        Admin::Stats(Group::Detail) | Admin::SwitchDetail(_) if !config.dump_enabled => {
            refusal("CLIENT_ERROR stats detail not allowed", Status::NotFound)
        }
        Admin::Stats(Group::HotKeys) if !config.dump_enabled => {
            refusal("CLIENT_ERROR stats hotkeys not allowed", Status::NotFound)
        }
        Admin::Stats(Group::Prefixes { .. }) if !config.dump_enabled => {
            refusal("CLIENT_ERROR stats prefixes not allowed", Status::NotFound)
        }
        Admin::Stats(Group::Settings) => {
            let stats = stats::view_for(
                viewer,
                Group::Settings,
                &Report::default(),
                &shared.describe(tenant, cx.now),
            );
            return Reply::Whole(reply::stats(&dialect, stats.pairs()));
        }
        Admin::Stats(group) => return broadcast(Task::Report(group, viewer), Answer::OK, cx),
        Admin::SwitchDetail(None) => {
            refusal("CLIENT_ERROR usage: stats detail on|off|dump", Status::NotFound)
        }
        Admin::SwitchDetail(Some(is_on)) => {
            shared.switch_detail(tenant, is_on);
            return broadcast(Task::SwitchDetail(tenant), Answer::OK, cx);
        }
        Admin::Dump { format, classes, limit } if config.dump_enabled => {
            return broadcast(
                Task::List(Listing::new(tenants.map(|_| tenant), format, classes, limit)),
                Answer::OK,
                cx,
            );
        }
        Admin::Dump { format, .. } => Answer::line(match format {
            DumpFormat::Cachedump => "CLIENT_ERROR stats cachedump not allowed",
            DumpFormat::Metadump => "ERROR metadump not allowed",
            DumpFormat::Mgdump => "ERROR key dump not allowed",
        }),
        Admin::GreetFollower | Admin::OpenFeed(_) | Admin::Feed { .. }
            if !config.dump_enabled || cx.peers[id].listener.is_none() =>
        {
            Answer::line("CLIENT_ERROR replicate not allowed")
        }
        Admin::GreetFollower | Admin::OpenFeed(_) if shared.warming.is_taking_over.load(Relaxed) => {
            Answer::line("BUSY the items of a predecessor are still arriving")
        }
        Admin::GreetFollower | Admin::OpenFeed(_) if shared.warming.is_undecided.load(Relaxed) => {
            Answer::line("BUSY it is looking for its own source")
        }
        Admin::GreetFollower => {
            return Reply::Whole(shared.followers.greet(&shared.pool, cx.now.seconds).into());
        }
        Admin::OpenFeed(opening) => match broadcasts.open_feed(id, opening, shared, cx) {
            Ok(reply) => {
                shared.audit.log(
                    AuditedAction::Replicate,
                    &cx.peers[id],
                    "it copies the cache and follows its changes",
                );
                return reply;
            }
            Err(line) => Answer::line(line),
        },
        Admin::Feed { scan_bytes } => return broadcasts.feed(id, scan_bytes as usize, shared, cx),
        Admin::SwitchTenant(tenant) => {
            match broadcasts.own_tenant(id).filter(|_| shared.pool.tenants().is_some()) {
                Some(own) => {
                    cx.peers[id].tenant = tenant.unwrap_or(own);
                    Answer::OK
                }
                None => Answer::line("CLIENT_ERROR only a follower of a server with tenants can switch"),
            }
        }
        Admin::StopFill if shared.warming.stop_fill() => {
            shared.audit.log(
                AuditedAction::StopFill,
                &cx.peers[id],
                "the fill takes the last changes, and ends",
            );
            return broadcast(Task::AwaitEndOfFill, Answer::OK, cx);
        }
        Admin::StopFill => Answer::line("NOT_FOUND"),
        Admin::Verbosity(level) => {
            let level = level.min(2) as u8;
            shared.verbosity.store(level, Relaxed);
            log::set_max_level(crate::observe::log_level(level));
            Answer::OK
        }
        Admin::TuneFlash(change) => {
            if let Some((flash, (setting, value))) = shared.pool.flash().zip(change) {
                flash.tuning.set(setting, value);
            }
            Answer::OK
        }
        Admin::MemoryLimit { mebibytes } => {
            let limit = (mebibytes as usize) << 20;
            let (is_too_low, limit) =
                (limit < 2 * config.item_bytes_max, limit.max(shared.shards() * PARTITION_BYTES_MIN));
            if is_too_low {
                Answer::line("MEMLIMIT_ADJUST_FAILED out of bounds or unable to adjust")
            } else if tenants.is_some_and(|tenants| limit < tenants.reserved_bytes()) {
                Answer::line("MEMLIMIT_ADJUST_FAILED the tenants have reserved more than that")
            } else if !config.flush_enabled && limit < shared.pool.budget.limit() {
                // A lower limit evicts at once, so it would be a way to flush.
                Answer::line("MEMLIMIT_ADJUST_FAILED lowering the limit is not allowed")
            } else {
                shared.pool.budget.set_limit(limit);
                shared.audit.log(
                    AuditedAction::MemoryLimit,
                    &cx.peers[id],
                    format_args!("the limit is {} MiB", limit >> 20),
                );
                Answer::OK
            }
        }
        Admin::Shutdown { .. } if !config.shutdown_enabled => {
            Answer::line("SERVER_ERROR: shutdown not enabled")
        }
        Admin::Shutdown { is_well_formed: false } => Answer::line("CLIENT_ERROR invalid shutdown mode"),
        Admin::Shutdown { is_well_formed: true } => {
            shared.audit.log(AuditedAction::Shutdown, &cx.peers[id], "the server stops");
            shared.host.shut_down();
            return Reply::Last(Vec::new());
        }
        Admin::RefreshCertificates => match refresh_certificates(&cx.peers[id], shared) {
            Ok(()) => Answer::OK,
            Err(_) if dialect == (Dialect::Text { noreply: true }) => Answer::OK,
            Err(cause) => {
                return Reply::Whole(format!("Error {}\r\n", cause.replace(['\r', '\n'], " ")).into());
            }
        },
        Admin::ListMechanisms | Admin::Login { .. } if dialect.is_binary() && !config.sasl => {
            Answer::status(Status::UnknownCommand)
        }
        Admin::ListMechanisms => Answer::OK.with_body("PLAIN"),
        Admin::Login { user, password } => return log_in(id, user, password, &dialect, shared, cx),
    };
    Reply::Whole(reply::answer_bytes(&answer, &dialect))
}

fn refresh_certificates(peer: &Peer, shared: &Shared) -> Result<(), String> {
    let outcome = shared.host.refresh_certificates();
    let action = AuditedAction::RefreshCertificates;
    match &outcome {
        Ok(()) => shared.audit.log(action, peer, "reloaded the certificates"),
        Err(cause) => shared.audit.log(action, peer, format_args!("keeping the old certificates: {cause}")),
    }
    outcome
}

fn open_watcher(
    watch: &Watch,
    shard: usize,
    peer: &Peer,
    shared: &Shared,
    now: Now,
) -> Result<Arc<Watcher>, &'static str> {
    let config = &shared.config;
    if !config.watch_enabled || !config.dump_enabled && watch.topics.show_keys() {
        return Err("CLIENT_ERROR watch commands not allowed");
    } else if peer.listener.is_none() {
        return Err("CLIENT_ERROR watch does not work over UDP");
    }
    let epoch_micros = (shared.host.describe().wall_time.as_micros() as u64).saturating_sub(now.micros);
    let owner = (peer.viewer(), shared.tenant(peer.tenant).filter(|_| !peer.viewer().sees_all));
    let watcher = shared.watchers.open(watch, owner, shard, config.watcher_buffer_bytes, epoch_micros);
    watcher.ok_or("WATCHER_TOO_MANY log watcher limit reached")
}

fn log_in(
    id: ConnectionId,
    user: &[u8],
    password: &[u8],
    dialect: &Dialect,
    shared: &Shared,
    cx: &mut Context,
) -> Reply {
    cx.counters.count(Event::Login);
    if shared.accounts.as_ref().is_some_and(|accounts| accounts.accepts(user, password)) {
        Reply::LoggedIn(user.into(), *dialect)
    } else {
        cx.counters.count(Event::LoginFailed);
        // Not the name, which may be a password in the wrong field.
        shared.audit.log(AuditedAction::FailedLogin, &cx.peers[id], "wrong user or password");
        let answer = refusal("CLIENT_ERROR authentication failure", Status::AuthFailure);
        Reply::Whole(reply::answer_bytes(&answer, dialect))
    }
}
