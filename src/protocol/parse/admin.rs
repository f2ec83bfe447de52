//! The grammar of the commands that concern the server.

use super::watch;
use super::words::{self, BAD_FORMAT, BAD_TTL, Words, number};
use crate::base::flash::Setting;
use crate::base::following::{Opening, Start};
use crate::base::operation::{KEY_BYTES_MAX, Ttl};
use crate::base::tenant::{TENANTS_MAX, Tenant};
use crate::protocol::admin::{Admin, ClientName, DumpFormat, Group};
use crate::protocol::answer::Answer;
use crate::protocol::command::Command;
use crate::protocol::dialect::Dialect;

/// The highest slab class that memcached's commands accept.
const CLASS_MAX: u32 = 63;

/// `Err` is the whole reply, which need not be an error.
type AdminOrReply<'a> = Result<Admin<'a>, &'static str>;

pub fn parse<'a>(name: &[u8], words: Words<'a>) -> Command<'a> {
    let mut arguments: Vec<&[u8]> = words.collect();
    // The only argument of `delete_prefix` is a prefix, whatever it spells.
    let may_be_silent = !matches!(name, b"stats" | b"watch" | b"replicate")
        && (name != b"delete_prefix" || arguments.len() > 1);
    let noreply = may_be_silent && arguments.pop_if(|last| last == b"noreply").is_some();
    let dialect = Dialect::Text { noreply };
    let parsed = match (name, &arguments[..]) {
        (b"quit", _) => return Command::Quit(None),
        (b"version", _) => return Command::Answer(Answer::VERSION, Dialect::TEXT),
        (b"stats", arguments) => stats(arguments),
        (b"watch", arguments) => watch::parse(arguments).map(Admin::Watch),
        (b"flush_all", []) => Ok(Admin::Flush(Ttl(0))),
        (b"flush_all", [delay, ..]) => words::ttl(delay).map(Admin::Flush).ok_or(BAD_TTL),
        (b"delete_prefix", [prefix]) if prefix.len() <= KEY_BYTES_MAX => Ok(Admin::DeletePrefix(prefix)),
        (b"delete_prefix", _) => Err(BAD_FORMAT),
        (b"close_client", [name]) => client_name(name).map(Admin::CloseClient).ok_or(BAD_FORMAT),
        (b"close_client", _) => Err(BAD_FORMAT),
        (b"replicate", arguments) => replicate(arguments).ok_or(BAD_FORMAT),
        (b"warm_stop", []) => Ok(Admin::StopFill),
        (b"warm_stop", _) => Err(BAD_FORMAT),
        (b"verbosity", arguments) => first_number(arguments).map(Admin::Verbosity).ok_or(BAD_FORMAT),
        (b"cache_memlimit", arguments) => match first_number(arguments) {
            None => Err("ERROR"),
            Some(..8) => Err("MEMLIMIT_TOO_SMALL cannot set maxbytes to less than 8m"),
            Some(1_000_000_001..) => Err("MEMLIMIT_ADJUST_FAILED input value is megabytes not bytes"),
            Some(mebibytes) => Ok(Admin::MemoryLimit { mebibytes }),
        },
        (b"shutdown", mode) => Ok(Admin::Shutdown { is_well_formed: matches!(mode, [] | [b"graceful"]) }),
        (b"refresh_certs", _) => Ok(Admin::RefreshCertificates),
        (b"lru_crawler", arguments) => crawler(arguments),
        (b"extstore", arguments) => extstore(arguments).map(Admin::TuneFlash).ok_or("ERROR"),
        (b"slabs", arguments) => Err(slabs(arguments)),
        (b"lru", arguments) => Err(lru(arguments)),
        (_, [.., last]) if last.starts_with(b"HTTP/") => return Command::Close(None),
        _ => return Command::Answer(Answer::line("ERROR"), Dialect::TEXT),
    };
    parsed.map_or_else(
        |line| Command::Answer(Answer::line(line), dialect),
        |admin| Command::Admin(admin, dialect),
    )
}

fn first_number(arguments: &[&[u8]]) -> Option<u32> {
    number(arguments.first()?)
}

fn client_name(word: &[u8]) -> Option<ClientName> {
    let address = || str::from_utf8(word).ok()?.parse().ok().map(ClientName::Address);
    number(word).map(ClientName::Descriptor).or_else(address)
}

fn decimal(word: &[u8]) -> Option<f64> {
    str::from_utf8(word).ok()?.parse().ok()
}

pub fn stats(arguments: &[&[u8]]) -> AdminOrReply<'static> {
    let group = match arguments {
        [] => Group::General,
        [b"settings", ..] => Group::Settings,
        [b"items", ..] => Group::Items,
        [b"slabs", ..] => Group::Slabs,
        [b"sizes", ..] => Group::Sizes,
        [b"conns", ..] => Group::Connections,
        [b"clients", ..] => Group::Clients,
        [b"latency", ..] => Group::Latency,
        [b"shards", ..] => Group::Shards,
        [b"hotkeys", ..] => Group::HotKeys,
        [b"tenants", ..] => Group::Tenants,
        [b"mrc", ..] => Group::Mrc,
        [b"extstore", ..] => Group::Extents,
        [b"prefixes"] => Group::Prefixes { depth: 1 },
        [b"prefixes", depth, ..] => match number(depth) {
            Some(depth @ 1..) => Group::Prefixes { depth },
            _ => return Err("CLIENT_ERROR the depth must be from 1 to 255"),
        },
        [b"detail", b"dump", ..] => Group::Detail,
        [b"detail", b"on", ..] => return Ok(Admin::SwitchDetail(Some(true))),
        [b"detail", b"off", ..] => return Ok(Admin::SwitchDetail(Some(false))),
        [b"detail", ..] => return Ok(Admin::SwitchDetail(None)),
        [b"reset", ..] => return Ok(Admin::ResetStats),
        [b"cachedump", class, limit, ..] => {
            return match (number(class), number(limit)) {
                (Some(class @ ..=CLASS_MAX), Some(limit)) => {
                    Ok(Admin::Dump { format: DumpFormat::Cachedump, classes: 1 << class, limit })
                }
                (Some(_), Some(_)) => Err("CLIENT_ERROR Illegal slab id"),
                _ => Err(BAD_FORMAT),
            };
        }
        [b"cachedump", ..] => return Err("CLIENT_ERROR bad command line"),
        _ => return Err("ERROR"),
    };
    Ok(Admin::Stats(group))
}

fn classes(list: &[u8]) -> Result<u64, &'static str> {
    if matches!(list, b"all" | b"hash") {
        return Ok(u64::MAX);
    }
    let add = |classes: u64, word| {
        Some(classes | 1 << number(word).filter(|class| (1..=CLASS_MAX).contains(class))?)
    };
    list.split(|&byte| byte == b',').try_fold(0, add).ok_or("BADCLASS invalid class id")
}

fn replicate(arguments: &[&[u8]]) -> Option<Admin<'static>> {
    let (server, from) = match *arguments {
        [b"next", bytes] => return number(bytes).map(|scan_bytes| Admin::Feed { scan_bytes }),
        [b"start", version] => {
            let first = Admin::OpenFeed(Opening { server: 0, from: Start::Now });
            let version = number::<u32>(version).filter(|&version| version > 0);
            return version.map(|version| if version == 1 { first } else { Admin::GreetFollower });
        }
        [b"tenant"] => return Some(Admin::SwitchTenant(None)),
        [b"tenant", tenant] => {
            let tenant = number(tenant).map(Tenant).filter(|tenant| tenant.index() < TENANTS_MAX);
            return tenant.map(|tenant| Admin::SwitchTenant(Some(tenant)));
        }
        [b"open", server] => (server, Start::Now),
        [b"rejoin", server] => (server, Start::Launch),
        [b"resume", server, ticket, replies] => {
            (server, Start::Place { ticket: number(ticket)?, replies: number(replies)? })
        }
        _ => return None,
    };
    Some(Admin::OpenFeed(Opening { server: number(server).filter(|&id| id > 1)?, from }))
}

fn crawler(arguments: &[&[u8]]) -> AdminOrReply<'static> {
    let dump = |format, list| classes(list).map(|classes| Admin::Dump { format, classes, limit: 0 });
    Err(match arguments {
        [b"metadump", list] => return dump(DumpFormat::Metadump, list),
        [b"mgdump", list] => return dump(DumpFormat::Mgdump, list),
        [b"crawl", list] => classes(list).err().unwrap_or("OK"),
        [b"tocrawl", count] => number::<u32>(count).map_or(BAD_FORMAT, |_| "OK"),
        [b"sleep", micros] => match number::<u32>(micros) {
            Some(..=1_000_000) => "OK",
            Some(_) => "CLIENT_ERROR sleep must be one second or less",
            None => BAD_FORMAT,
        },
        [b"enable" | b"disable"] => "OK",
        _ => "ERROR",
    })
}

fn extstore(arguments: &[&[u8]]) -> Option<Option<(Setting, u32)>> {
    match arguments {
        [b"free_memchunks", class, limit, ..] => {
            number::<u32>(limit).and(number::<u32>(class).filter(|class| *class <= CLASS_MAX)).map(|_| None)
        }
        [b"low_ttl" | b"compact_under" | b"drop_under" | b"max_sleep" | b"drop_unread", value, ..] => {
            number::<u32>(value).map(|_| None)
        }
        [name, value, ..] => {
            Setting::parse(str::from_utf8(name).ok()?, str::from_utf8(value).ok()?).map(Some)
        }
        _ => None,
    }
}

/// There are no slabs to tune; this only checks the arguments as memcached does.
fn slabs(arguments: &[&[u8]]) -> &'static str {
    let class = |word: &[u8]| str::from_utf8(word).ok()?.parse::<i32>().ok();
    match arguments {
        [b"reassign", source, target] => match (class(source), class(target)) {
            (Some(source), Some(target)) if source == target => "SAME src and dst class are identical",
            (Some(-1..=63), Some(0..=63)) => "OK",
            (Some(_), Some(_)) => "BADCLASS invalid src or dst class id",
            _ => BAD_FORMAT,
        },
        [b"automove", b"ratio" | b"freeratio", rest @ ..] => {
            rest.first().and_then(|ratio| decimal(ratio)).map_or("ERROR", |_| "OK")
        }
        [b"automove", b"window", rest @ ..] => match first_number(rest) {
            Some(3..=1800) => "OK",
            Some(_) => "CLIENT_ERROR automove window too low or too high",
            None => BAD_FORMAT,
        },
        [b"automove", level, ..] => {
            number(level).map_or(BAD_FORMAT, |level: u32| if level <= 2 { "OK" } else { "ERROR" })
        }
        _ => "ERROR",
    }
}

/// Likewise for the LRU.
fn lru(arguments: &[&[u8]]) -> &'static str {
    match arguments {
        [b"tune", hot, warm, hot_factor, warm_factor, ..] => {
            match (number::<u32>(hot), number::<u32>(warm), decimal(hot_factor), decimal(warm_factor)) {
                (Some(hot), Some(warm), Some(_), Some(_)) if hot.saturating_add(warm) > 80 => {
                    "ERROR hot and warm pcts must not exceed 80"
                }
                (Some(_), Some(_), Some(hot), Some(warm)) if hot > 0.0 && warm > 0.0 => "OK",
                (Some(_), Some(_), Some(_), Some(_)) => "ERROR hot/warm age factors must be greater than 0",
                _ => "ERROR",
            }
        }
        [b"mode", b"flat" | b"segmented", ..] => "OK",
        [b"temp_ttl", ttl, ..] if words::ttl(ttl).is_some() => "OK",
        _ => "ERROR",
    }
}
