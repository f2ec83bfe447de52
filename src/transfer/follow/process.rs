//! What `stats` says of a source that cannot list its changes: a memcached, or 0.2.0 and earlier.

use std::collections::HashMap;
use std::io;

use crate::transfer::link::{Link, number, unexpected, words};

const LINES_MAX: usize = 1000;
/// While all are zero, it has no item, and nobody has tried to change one.
const USES: [&str; 8] = [
    "curr_items",
    "total_items",
    "cmd_set",
    "cmd_flush",
    "cmd_touch",
    "delete_misses",
    "incr_misses",
    "decr_misses",
];

#[derive(Clone, Copy)]
pub struct SourceProcess {
    pub pid: u64,
    pub uptime: u64,
    pub time: u32,
    pub items: u64,
    pub has_flash: bool,
    pub is_blank: bool,
    pub is_follower: bool,
}

impl SourceProcess {
    pub async fn ask(link: &mut Link) -> io::Result<Self> {
        let mut stats = HashMap::<String, Option<u64>>::new();
        link.send("stats\r\n")?;
        for _ in 0..LINES_MAX {
            let line = link.line().await?;
            match words(line).collect::<Vec<_>>()[..] {
                [b"END"] => break,
                [b"STAT", name, value, ..] => {
                    _ = stats.insert(name.escape_ascii().to_string(), number(value))
                }
                _ => return Err(unexpected(line)),
            }
        }
        let get = |name: &str| stats.get(name).copied().flatten();
        let [pid, uptime, time, items] =
            ["pid", "uptime", "time", "curr_items"].map(|it| get(it).unwrap_or(0));
        Ok(Self {
            pid,
            uptime,
            time: time as u32,
            items,
            has_flash: stats.keys().any(|name| name.starts_with("extstore_")),
            is_blank: USES.iter().all(|name| get(name) == Some(0)),
            is_follower: get("warm_active") == Some(1),
        })
    }
}
