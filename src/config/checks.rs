//! The rules between flags.

use super::failure::Failure;
use super::settings::{Config, Protocol, Security};

/// Refuses contradictions, and narrows every listener to the protocols on which a client can log in.
pub fn reconcile(config: &mut Config, protocol: Option<Protocol>) -> Result<(), Failure> {
    if config.item_bytes_max > config.memory_bytes / 2 {
        return Err(Failure::usage(format!(
            "the item size limit (-I, {} bytes) cannot be more than half of the memory (-m {})",
            config.item_bytes_max,
            config.memory_bytes >> 20
        )));
    }
    authentication(config, protocol)?;
    tls(config)?;
    if let Some(shards) = config.shards.filter(|&shards| shards < config.napi_ids as usize) {
        let queues = config.napi_ids;
        config
            .notes
            .push(format!("-N {queues} is more than the {shards} shards, so queues will share shards"));
    }
    if config.saved_age_max.is_some() && config.memory_file.is_none() {
        config.notes.push("--max-saved-age has no effect without -e".into());
    }
    if config.handover.is_some() && config.handover == config.unix_socket {
        return Err(Failure::usage("--handover needs a path of its own, not that of -s"));
    }
    if config.unix_socket.is_some() {
        if !config.listen.is_empty() || config.udp_port.is_some() {
            config.notes.push("-l and -U have no effect: -s turns the network off".into());
        }
    } else if config.tcp_port.is_none() && config.udp_port.is_none() {
        return Err(Failure::usage(
            "nothing to listen on: -p 0 turns TCP off, and neither -U nor -s is given",
        ));
    }
    Ok(())
}

fn authentication(config: &mut Config, protocol: Option<Protocol>) -> Result<(), Failure> {
    if (config.auth_file.is_some() || config.sasl) && config.udp_port.is_some() {
        return Err(Failure::usage("UDP clients cannot log in: with -Y or -S, use -U 0"));
    }
    let (only, rule) = match (config.auth_file.is_some(), config.sasl) {
        (true, false) => (Protocol::Text, "-Y allows only the ascii protocol, unless -S is given too"),
        (false, true) => (Protocol::Binary, "-S allows only the binary protocol, unless -Y is given too"),
        _ => {
            config.protocol = protocol.unwrap_or(Protocol::Auto);
            return Ok(());
        }
    };
    if protocol.is_some_and(|protocol| protocol != only) {
        return Err(Failure::usage(format!("-B: {rule}")));
    }
    config.protocol = only;
    for protocol in config.listen.iter_mut().filter_map(|entry| entry.protocol.as_mut()) {
        if *protocol == Protocol::Auto {
            config.notes.push(format!("-l proto[negotiating] has no effect: {rule}"));
            *protocol = only;
        } else if *protocol != only {
            return Err(Failure::system(format!("-l proto[...]: {rule}")));
        }
    }
    Ok(())
}

fn tls(config: &mut Config) -> Result<(), Failure> {
    let mut prefixes = config.listen.iter().filter_map(|entry| entry.security);
    let Some(tls) = &config.tls else {
        return match prefixes.next() {
            Some(_) => Err(Failure::system("the -l prefixes notls:, btls: and mtls: need -Z")),
            None => Ok(()),
        };
    };
    if config.tcp_port.is_none() {
        return Err(Failure::usage("-Z needs a TCP port"));
    }
    if tls.ca_cert.is_none() {
        if tls.verify_mode >= 2 || prefixes.any(|security| security == Security::MutualTls) {
            return Err(Failure::usage("requiring client certificates needs -o ssl_ca_cert=FILE"));
        }
        if tls.verify_mode == 1 {
            config.notes.push("-o ssl_verify_mode=1 has no effect without ssl_ca_cert".into());
        }
    }
    if config.unix_socket.is_some() {
        config.notes.push("-Z has no effect on a Unix socket".into());
    } else if config.udp_port.is_some() {
        config.notes.push("-Z has no effect on UDP, which stays unencrypted and open to any client".into());
    }
    Ok(())
}
