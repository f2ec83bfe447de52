//! The manual page and the shells' completions, made from the definition of the flags.

use std::io::{self, Write};

use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;

use super::failure::Failure;

const DESCRIPTION: &str = "\
shardcached is an in-memory cache that speaks memcached's text, meta and binary protocols and takes its \
command line. Each CPU runs one shard, on io_uring, or on epoll where io_uring is not available.";

const CLOSING_SECTIONS: &str = r#".SH SIGNALS
.TP
.BR TERM ", " INT ", " USR1
Finish the requests that have been read, save the cache under \fB\-e\fR, and exit.
.TP
.B HUP
Read the password files and the certificates again.
.TP
.B USR2
Under \fB\-\-handover\fR, start the binary that is now on disk and hand everything over to it.
.SH FILES
.TP
.I /etc/default/shardcached
The flags of the systemd service.
.TP
.I /usr/share/doc/shardcached/
The full manual, which also lists the environment variables and the exit codes.
.SH SEE ALSO
.BR memcached (1)
"#;

pub fn generate(kind: &str, mut command: Command, extended_help: &str) -> Result<String, Failure> {
    let mut text = Vec::new();
    let mut complete = |shell| clap_complete::generate(shell, &mut command, "shardcached", &mut text);
    match kind {
        "bash" => complete(Shell::Bash),
        "zsh" => complete(Shell::Zsh),
        "fish" => complete(Shell::Fish),
        "man" => write_page(command, extended_help, &mut text).expect("a vector takes any write"),
        _ => return Err(Failure::invalid(format!("--generate takes man, bash, zsh or fish, not {kind:?}"))),
    }
    Ok(String::from_utf8_lossy(&text).trim_end().to_owned())
}

fn write_page(command: Command, extended_help: &str, page: &mut Vec<u8>) -> io::Result<()> {
    let man = Man::new(command.long_about(DESCRIPTION))
        .source(concat!("shardcached ", env!("CARGO_PKG_VERSION")))
        .manual("User Commands");
    man.render_title(page)?;
    man.render_name_section(page)?;
    writeln!(page, ".SH SYNOPSIS\n.B shardcached\n.RI [ OPTION ]...")?;
    man.render_description_section(page)?;
    man.render_options_section(page)?;
    writeln!(page, ".SH \"OPTIONS OF \\-o\"")?;
    for line in extended_help.replace('-', "\\-").lines().skip(1) {
        match line.strip_prefix("  ").and_then(|option| option.split_once("  ")) {
            Some(("", more)) => writeln!(page, "{}", more.trim())?,
            Some((name, meaning)) => writeln!(page, ".TP\n.B {name}\n{}", meaning.trim())?,
            None => writeln!(page, ".PP\n{}", line.trim())?,
        }
    }
    page.write_all(CLOSING_SECTIONS.as_bytes())
}
