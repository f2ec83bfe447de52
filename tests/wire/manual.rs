//! The pages under `docs/`, held against the server.

use std::process::Command;

use crate::support::{Server, program};

#[test]
fn the_protocol_pages_examples_get_the_replies_shown() {
    let examples: Vec<_> = include_str!("../../docs/protocol.md").split("```memcached\n").skip(1).collect();
    assert!(!examples.is_empty());
    let server = Server::start(&["-t", "3"]);
    let mut client = server.client();
    for line in examples.iter().flat_map(|example| example.lines().take_while(|line| *line != "```")) {
        match line.strip_prefix("> ") {
            Some(request) => client.send(format!("{request}\r\n")),
            None => assert_eq!(client.read_line(), line),
        }
    }
    assert_eq!(client.line("mn"), "MN");
}

#[test]
fn every_stat_is_documented() {
    let page = include_str!("../../docs/stats.md");
    let server = Server::start(&["-t", "2"]);
    let mut client = server.client();
    client.set("k", "v");
    for group in ["", "settings", "items", "slabs", "shards"] {
        for key in client.stats_of(group).keys() {
            let name = key.rsplit(':').next().unwrap();
            let is_listed = ["`", "`N:"].iter().any(|before| page.contains(&format!("{before}{name}`")));
            assert!(is_listed, "{key} of `stats {group}`");
        }
    }
}

/// `--help` is made from the same definition that parses the flags.
#[test]
fn the_flag_reference_has_the_flags_and_the_defaults_of_the_help() {
    let page = include_str!("../../docs/flags.md");
    let output = Command::new(program()).arg("--help").env("COLUMNS", "110").output().unwrap();
    let help = String::from_utf8(output.stdout).unwrap();
    let words = |text: &'static str| text.split('`').skip(1).step_by(2).flat_map(|it| it.split([' ', '=']));

    // An entry starts with its names. Its description may go on in lines that are indented further.
    let mut entries: Vec<String> = Vec::new();
    for line in help.lines().filter(|line| line.starts_with("  ")) {
        match entries.last_mut().filter(|_| line.starts_with("       ")) {
            Some(entry) => *entry += &format!(" {}", line.trim()),
            None => entries.push(line.trim().to_owned()),
        }
    }
    let mut names = Vec::new();
    for entry in &entries {
        let spellings = entry.split("  ").next().unwrap().split(", ");
        let default = entry.split_once("[default: ").and_then(|(_, rest)| rest.split([']', ',', ' ']).next());
        for name in spellings.map(|spelling| spelling.split([' ', '=', '[']).next().unwrap()) {
            let has_name = |line: &&'static str| {
                words(line.split(" | ").next().unwrap()).any(|word| word == name)
                    && line.starts_with(['|', '-'])
            };
            let row = page.lines().find(has_name).unwrap_or_else(|| panic!("{name} is not documented"));
            if let Some(number) = default.filter(|text| text.starts_with(|it: char| it.is_ascii_digit())) {
                let stated = row.split(" | ").nth(1).and_then(|cell| cell.split([',', ' ']).next());
                assert_eq!(stated, Some(number), "the default of {name}");
            }
            names.push(name);
        }
    }
    for flag in words(page).filter(|word| word.starts_with('-')) {
        assert!(names.contains(&flag), "{flag} does not exist");
    }
}
