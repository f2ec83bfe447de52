//! What can be counted of many cores without having them: shards take turns on one thread.
//!
//! `docs/performance.md` has the figures and the method. It needs valgrind, under which it runs
//! itself. An argument chooses one of the `TABLES`. After `profiles` may come the numbers of some, and
//! after `stays` some sizes of values.

#[path = "../../tests/support/cluster.rs"]
mod cluster;
mod full_cache;
mod guard;
mod instructions;
mod lines;
mod load;
mod model;
mod profile;
mod profiles;
mod skew;
mod stays;
mod tracer;
#[allow(dead_code, reason = "only its Zipf is used here")]
#[path = "../wire/workloads.rs"]
mod workloads;

use std::fmt::Display;
use std::str::FromStr;

use anyhow::{Result, bail};

use profile::Profile;

const SHARD_COUNTS: [usize; 4] = [2, 8, 64, 192];
const TABLES: [&str; 8] = ["guard", "costs", "grammar", "idle-shards", "lines", "stays", "skew", "profiles"];

fn parse_all<T: FromStr>(words: &[&str]) -> Result<Vec<T>, T::Err> {
    words.iter().map(|word| word.parse()).collect()
}

/// For the benchmark that has started this process under valgrind.
fn report(figures: &[impl Display]) {
    figures.iter().for_each(|figure| println!("{figure}"));
}

fn run(arguments: &[&str]) -> Result<()> {
    match arguments {
        [] => TABLES.into_iter().try_for_each(|table| run(&[table]))?,
        ["guard"] => guard::check()?,
        ["costs"] => instructions::print_costs(&SHARD_COUNTS)?,
        ["grammar"] => instructions::print_grammar_costs()?,
        ["idle-shards"] => instructions::print_idle_costs(&SHARD_COUNTS)?,
        ["lines"] => lines::print()?,
        ["stays"] => stays::print(&stays::VALUE_SIZES)?,
        ["stays", sizes @ ..] => stays::print(&parse_all(sizes)?)?,
        ["skew"] => skew::print(&SHARD_COUNTS),
        ["profiles"] => profiles::print(&Profile::all())?,
        ["profiles", clusters @ ..] => profiles::print(&parse_all(clusters)?)?,

        [case @ ("uniform" | "unusual"), shards, connections, depth, held] => report(&instructions::uniform(
            shards.parse()?,
            connections.parse()?,
            depth.parse()?,
            held.parse()?,
            *case == "unusual",
        )),
        ["guarded", case] => report(&[guard::play(case.parse()?)]),
        ["idle", shards] => report(&instructions::among_idle(shards.parse()?)),
        ["traced-lines", case] => report(&lines::play(case.parse()?)),
        ["traced-stays", value, explains] => report(&stays::play(value.parse()?, explains.parse()?)),
        ["traced-profile", cluster, shards, explains] => {
            report(&profiles::play(&cluster.parse()?, shards.parse()?, explains.parse()?))
        }
        _ => bail!("choose one of the tables {TABLES:?}"),
    }
    Ok(())
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    run(&arguments.iter().map(String::as_str).collect::<Vec<_>>())
}
