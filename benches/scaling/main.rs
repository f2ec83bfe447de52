//! What can be counted of many cores without having them: shards take turns on one thread.
//!
//! `docs/simulated-cores.md` has the figures and the method. It needs valgrind, under which it runs
//! itself. An argument chooses one table: `costs`, `grammar`, `idle-shards`, `lines` or `skew`.

#[path = "../../tests/support/cluster.rs"]
mod cluster;
mod instructions;
mod lines;
mod load;
mod skew;

use anyhow::{Result, bail};

const SHARD_COUNTS: [usize; 4] = [2, 8, 64, 192];

fn print(table: &str) -> Result<()> {
    match table {
        "costs" => instructions::print_costs(&SHARD_COUNTS)?,
        "grammar" => instructions::print_grammar_costs()?,
        "idle-shards" => instructions::print_idle_costs(&SHARD_COUNTS)?,
        "lines" => lines::print()?,
        "skew" => skew::print(&SHARD_COUNTS),
        _ => bail!("there is no table called {table:?}"),
    }
    Ok(())
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let counts = match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [case @ ("uniform" | "unusual"), shards, connections, depth, held] => instructions::uniform(
            shards.parse()?,
            connections.parse()?,
            depth.parse()?,
            held.parse()?,
            *case == "unusual",
        ),
        ["idle", shards] => instructions::among_idle(shards.parse()?),
        ["traced"] => lines::make_requests(),
        [] => return ["costs", "grammar", "idle-shards", "lines", "skew"].into_iter().try_for_each(print),
        tables => return tables.iter().copied().try_for_each(print),
    };
    counts.iter().for_each(|count| println!("{count}"));
    Ok(())
}
