//! Runs the commands that concern the server, on the shard that received them.

use std::sync::atomic::Ordering::Relaxed;

use super::errand::{Errand, Task};
use super::output::Piece;
use super::{ConnectionId, Shard};
use crate::base::counters::Event;
use crate::observe::dump::Listing;
use crate::observe::stats;
use crate::protocol::{Admin, Answer, Dialect, DumpFormat, Group, Status, reply};

/// A shard needs a table and a few segments whatever it holds, so the limit is at least this each.
pub const SHARD_BYTES_MIN: usize = 256 << 10;

fn refusal(line: &'static str, status: Status) -> Answer {
    Answer::line(line).with_status(status)
}

impl Shard {
    pub(super) fn administer(&mut self, id: ConnectionId, command: Admin, dialect: Dialect) {
        self.counters.count(Event::Request);
        let config = &self.shared.config;
        let answer = match command {
            Admin::Flush(delay) => {
                self.counters.count(Event::Flush);
                if config.flush_enabled {
                    // A second early, as in memcached, so that nothing is readable once the delay is over.
                    let at = if delay.0 == 0 { 0 } else { delay.expiry(self.now).saturating_sub(1) };
                    return self.start_errand(id, Errand::everywhere(Task::Flush(at), Answer::OK, dialect));
                }
                refusal("CLIENT_ERROR flush_all not allowed", Status::AuthFailure)
            }
            Admin::DeletePrefix(_) if !config.flush_enabled => {
                Answer::line("CLIENT_ERROR delete_prefix not allowed")
            }
            Admin::DeletePrefix(prefix) => {
                return self.start_errand(
                    id,
                    Errand::everywhere(Task::DeletePrefix(prefix.into()), Answer::OK, dialect),
                );
            }
            Admin::ResetStats => {
                return self
                    .start_errand(id, Errand::everywhere(Task::ResetStats, Answer::line("RESET"), dialect));
            }
            Admin::Stats(Group::Prefixes) | Admin::RecordPrefixes(_) if !config.dump_enabled => {
                refusal("CLIENT_ERROR stats detail not allowed", Status::NotFound)
            }
            Admin::Stats(Group::HotKeys) if !config.dump_enabled => {
                refusal("CLIENT_ERROR stats hotkeys not allowed", Status::NotFound)
            }
            Admin::Stats(Group::Settings) => {
                let settings = stats::settings(&self.shared.describe(self.now));
                return self.answer_with(id, reply::stats(&dialect, settings.pairs()));
            }
            Admin::Stats(group) => return self.start_errand(id, Errand::report(group, dialect)),
            Admin::RecordPrefixes(None) => {
                refusal("CLIENT_ERROR usage: stats detail on|off|dump", Status::NotFound)
            }
            Admin::RecordPrefixes(Some(is_on)) => {
                self.shared.records_prefixes.store(is_on, Relaxed);
                return self.start_errand(id, Errand::everywhere(Task::CatchUp, Answer::OK, dialect));
            }
            Admin::Dump { format, classes, limit } if config.dump_enabled => {
                return self.start_errand(id, Errand::dump(Listing::new(format, classes, limit)));
            }
            Admin::Dump { format, .. } => Answer::line(match format {
                DumpFormat::Cachedump => "CLIENT_ERROR stats cachedump not allowed",
                DumpFormat::Metadump => "ERROR metadump not allowed",
                DumpFormat::Mgdump => "ERROR key dump not allowed",
            }),
            Admin::Verbosity(level) => {
                let level = level.min(2) as u8;
                self.shared.verbosity.store(level, Relaxed);
                log::set_max_level(crate::observe::log_level(level));
                Answer::OK
            }
            Admin::MemoryLimit { mebibytes } => {
                let limit = (mebibytes as usize) << 20;
                if limit < 2 * config.item_bytes_max {
                    Answer::line("MEMLIMIT_ADJUST_FAILED out of bounds or unable to adjust")
                } else {
                    self.shared.pool.budget.set_limit(limit.max(self.shared.shards() * SHARD_BYTES_MIN));
                    Answer::OK
                }
            }
            Admin::Shutdown { .. } if !config.shutdown_enabled => {
                Answer::line("SERVER_ERROR: shutdown not enabled")
            }
            Admin::Shutdown { is_well_formed: false } => Answer::line("CLIENT_ERROR invalid shutdown mode"),
            Admin::Shutdown { is_well_formed: true } => {
                self.shared.host.shut_down();
                self.connections[id].is_closing = true;
                return self.answer_with(id, Vec::new());
            }
            Admin::RefreshCertificates => match self.shared.host.refresh_certificates() {
                Ok(()) => Answer::OK,
                Err(_) if dialect == (Dialect::Text { noreply: true }) => Answer::OK,
                Err(cause) => {
                    return self
                        .answer_with(id, format!("Error {}\r\n", cause.replace(['\r', '\n'], " ")).into());
                }
            },
            Admin::ListMechanisms | Admin::Login { .. }
                if dialect.is_binary() && self.shared.logins.sasl.is_none() =>
            {
                Answer::status(Status::UnknownCommand)
            }
            Admin::ListMechanisms => Answer::OK.with_body("PLAIN"),
            Admin::Login { user, password } => self.log_in(id, user, password, &dialect),
        };
        self.answer(id, answer, &dialect);
    }

    fn log_in(&mut self, id: ConnectionId, user: &[u8], password: &[u8], dialect: &Dialect) -> Answer {
        let logins = &self.shared.logins;
        let credentials = if dialect.is_binary() { &logins.sasl } else { &logins.text };
        self.counters.count(Event::Login);
        if credentials.as_ref().is_some_and(|credentials| credentials.accepts(user, password)) {
            self.connections[id].parser.unlock();
            Answer::line("STORED").with_body("Authenticated")
        } else {
            self.counters.count(Event::LoginFailed);
            refusal("CLIENT_ERROR authentication failure", Status::AuthFailure)
        }
    }

    pub(super) fn answer(&mut self, id: ConnectionId, answer: Answer, dialect: &Dialect) {
        let room = self.output.room();
        let len = answer.render(room, dialect).len;
        // Owned, because any number of errands may end in one turn.
        let bytes = room[..len].to_vec();
        self.answer_with(id, bytes);
    }

    pub(super) fn answer_with(&mut self, id: ConnectionId, bytes: Vec<u8>) {
        self.output.push(Piece::Owned(bytes.into()));
        self.connections[id].last_progress = self.now.micros;
        if self.output.seal(id).0 == 0 {
            self.silent.push(id);
        }
    }
}
