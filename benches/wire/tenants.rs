//! What sharing one server among tenants gains in hits, and costs in memory.

use std::fs;

use anyhow::Result;

use crate::client::Client;
use crate::items::KEY_BYTES;
use crate::memory::read_through;
use crate::report::{Table, mib, progress};
use crate::server::{Program, Programs, Server};
use crate::trace::{self, Request};

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, default_value_t = 256)]
    tenants: usize,
    #[arg(long, default_value_t = 64)]
    shards: usize,
    #[arg(long, value_name = "MIB", default_value_t = 4096)]
    memory: usize,
    #[arg(long, default_value_t = 300)]
    value_bytes: usize,
}

/// With a client of each tenant. All have the same `settings`.
fn start(program: &Program, flags: &str, count: usize, settings: &str) -> Result<(Server, Vec<Client>)> {
    let directory = tempfile::tempdir()?;
    let [tenants, passwords] = ["tenants", "passwords"].map(|name| directory.path().join(name));
    let each = |line: &dyn Fn(usize) -> String| (0..count).map(line).collect::<String>();
    fs::write(&tenants, each(&|it| format!("[tenants.t{it}]\nusers = [\"t{it}\"]\n{settings}\n")))?;
    fs::write(&passwords, each(&|it| format!("t{it}:secret\n")))?;
    let server =
        program.start(&format!("{flags} --tenants {} -Y {}", tenants.display(), passwords.display()))?;
    let log_in = |number| {
        let (mut client, login) = (server.connect()?, format!("t{number} secret"));
        client.queued.extend(format!("set login 0 0 {}\r\n{login}\r\n", login.len()).bytes());
        client.expect("STORED").map(|()| client)
    };
    let clients = (0..count).map(log_in).collect::<Result<_>>()?;
    Ok((server, clients))
}

/// The items of a full cache, and the peak memory of the process.
pub fn run(program: &Program, options: &Options) -> Result<()> {
    let Options { tenants, shards, memory, value_bytes } = *options;
    let flags = format!("-t {shards} -m {memory} -c {}", 2 * tenants + 1024);
    let mut table = Table::new(
        format!("A full cache at `{flags}`, with random values of {value_bytes} B"),
        &["Tenants", "Items", "Peak MiB", "Items per MiB"],
    );
    let reserved = format!("reserved_mb = {}", memory / 2 / tenants);
    for (name, settings) in [("None", None), ("Without quotas", Some("")), ("Half reserved", Some(&reserved))]
    {
        progress(format!("filling: {name}"));
        let (server, mut clients) = match settings {
            Some(settings) => start(program, &flags, tenants, settings)?,
            None => {
                let server = program.start(&flags)?;
                let clients = (0..tenants).map(|_| server.connect()).collect::<Result<_>>()?;
                (server, clients)
            }
        };
        for id in 0..(memory << 20) / (KEY_BYTES + value_bytes) * 5 / 4 {
            let client = &mut clients[id % tenants];
            client.store("set", id as u64, value_bytes)?;
            // Reads give each tenant its miss-ratio curve.
            if id / tenants % 64 == 0 {
                client.get([id as u64])?;
            }
        }
        // Without tenants, each client sees all.
        let counts =
            clients.iter_mut().map(|client| client.stat("curr_items")).collect::<Result<Vec<_>>>()?;
        let items = if settings.is_some() { counts.iter().sum() } else { counts[tenants - 1] };
        let peak = mib(server.peak_resident_bytes()?);
        table.row([
            name.into(),
            items.to_string(),
            format!("{peak:.0}"),
            format!("{:.0}", items as f64 / peak),
        ]);
    }
    table.print();
    Ok(())
}

/// The misses of each trace. They run side by side, each at the pace at which all end together.
fn replay(clients: &mut [Client], traces: &[(String, Vec<Request>)], batch: usize) -> Result<Vec<usize>> {
    let rounds = traces.iter().map(|(_, requests)| requests.len().div_ceil(batch)).max().unwrap_or(0);
    let mut misses = vec![0; traces.len()];
    for round in 0..rounds {
        for (((_, requests), client), misses) in traces.iter().zip(&mut *clients).zip(&mut misses) {
            let [start, end] =
                [round, round + 1].map(|it| it * requests.len().div_ceil(batch) / rounds * batch);
            if start < end {
                *misses += read_through(client, &requests[start..end.min(requests.len())])?;
            }
        }
    }
    Ok(misses)
}

/// Each trace as a tenant of one server, beside a memcached for each with an even part of the memory.
pub fn run_traces(
    programs: &Programs,
    traces: &[(String, Vec<Request>)],
    options: &trace::Options,
) -> Result<()> {
    let mut table = Table::new(
        "Misses of tenants that store what they missed (`-t 2`)",
        &["Trace", "`-m` in all", "A memcached each", "Tenants", "Tenants that reserve half their part"],
    );
    for &memory in &options.memory {
        let (count, batch) = (traces.len(), options.batch.into());
        let servers = traces.iter().map(|_| programs.memcached.start(&format!("-t 2 -m {}", memory / count)));
        let servers = servers.collect::<Result<Vec<_>>>()?;
        let mut clients = servers.iter().map(Server::connect).collect::<Result<Vec<_>>>()?;
        let mut columns = vec![replay(&mut clients, traces, batch)?];
        for reserved in [0, memory / count / 2] {
            let (flags, settings) = (format!("-t 2 -m {memory}"), format!("reserved_mb = {reserved}"));
            let (_server, mut clients) = start(&programs.ours, &flags, count, &settings)?;
            columns.push(replay(&mut clients, traces, batch)?);
        }
        let rows = traces.iter().enumerate().map(|(index, (name, _))| (&name[..], index..index + 1));
        for (name, range) in rows.chain([("All", 0..count)]) {
            let reads: usize = traces[range.clone()].iter().map(|(_, requests)| requests.len()).sum();
            let share =
                |misses: &Vec<usize>| misses[range.clone()].iter().sum::<usize>() as f64 / reads as f64;
            let shares = columns.iter().map(|misses| format!("{:.1}%", 100.0 * share(misses)));
            table.row([name.into(), memory.to_string()].into_iter().chain(shares).collect::<Vec<_>>());
        }
    }
    table.print();
    Ok(())
}
