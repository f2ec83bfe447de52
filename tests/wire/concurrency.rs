//! Commands are atomic, whichever shards their clients landed on.

use std::sync::Barrier;

use crate::support::{Client, Server, in_parallel};
use crate::{numbered, on_each_server};

const CLIENTS: usize = 12;
const RACES: usize = 200;

/// Has every client make `attempt` on every key, and checks that each key had one winner. Returns the winners.
fn race(server: &Server, attempt: impl Fn(&mut Client, usize, usize) -> bool + Sync) -> Vec<usize> {
    let start = Barrier::new(CLIENTS);
    let wins = in_parallel(CLIENTS, |racer| {
        start.wait();
        let mut client = server.client();
        (0..RACES).map(|key| attempt(&mut client, racer, key)).collect::<Vec<_>>()
    });
    let winner_of = |key: usize| {
        let winners: Vec<_> = (0..CLIENTS).filter(|&racer| wins[racer][key]).collect();
        assert_eq!(winners.len(), 1, "winners of key {key}: {winners:?}");
        winners[0]
    };
    (0..RACES).map(winner_of).collect()
}

#[track_caller]
fn won(reply: &str, victory: &str, defeat: &str) -> bool {
    assert!(reply == victory || reply == defeat, "{reply:?}");
    reply == victory
}

fn assert_winners_stored(server: &Server, winners: &[usize]) {
    let mut client = server.client();
    for (key, winner) in winners.iter().enumerate() {
        assert_eq!(client.get(&format!("k{key}")), Some(winner.to_string().into()));
    }
}

#[test]
fn incr_hands_out_every_number_once() {
    const PIPELINES: usize = 50;
    const DEPTH: usize = 20;
    on_each_server(&[], |server| {
        server.client().set("counter", "0");
        let seen = in_parallel(CLIENTS, |_| {
            let mut client = server.client();
            let mut seen: Vec<usize> = Vec::new();
            for _ in 0..PIPELINES {
                client.send("incr counter 1\r\n".repeat(DEPTH));
                seen.extend((0..DEPTH).map(|_| client.read_line().parse::<usize>().unwrap()));
            }
            assert!(seen.is_sorted(), "one connection's increments ran out of order");
            seen
        });
        let mut seen = seen.concat();
        seen.sort_unstable();
        assert!(seen.into_iter().eq(1..=CLIENTS * PIPELINES * DEPTH));
    });
}

#[test]
fn add_has_one_winner() {
    on_each_server(&[], |server| {
        let winners = race(server, |client, racer, key| {
            won(&client.store("add", &format!("k{key}"), 0, racer.to_string()), "STORED", "NOT_STORED")
        });
        assert_winners_stored(server, &winners);
    });
}

#[test]
fn cas_has_one_winner() {
    on_each_server(&[], |server| {
        let mut client = server.client();
        let token_of = |key: &String| {
            client.set(key, "unclaimed");
            client.line(&format!("mg {key} c")).strip_prefix("HD c").unwrap().to_owned()
        };
        let tokens: Vec<_> = numbered("k", RACES).iter().map(token_of).collect();
        let winners = race(server, |client, racer, key| {
            let request = format!("cas k{key} 0 0 {} {}\r\n{racer}", racer.to_string().len(), tokens[key]);
            won(&client.line(&request), "STORED", "EXISTS")
        });
        assert_winners_stored(server, &winners);
    });
}

#[test]
fn a_vivifying_get_has_one_winner() {
    on_each_server(&[], |server| {
        race(server, |client, _, key| won(&client.line(&format!("mg k{key} N300")), "HD W", "HD Z"));
    });
}

#[test]
fn a_value_being_overwritten_is_never_torn() {
    const LENGTHS: [usize; 4] = [10, 3_000, 70_000, 600_000];
    on_each_server(&["-m", "256"], |server| {
        server.client().set("contested", [0; LENGTHS[0]]);
        in_parallel(LENGTHS.len(), |writer| {
            let mut client = server.client();
            for _ in 0..100 {
                client.set("contested", vec![writer as u8; LENGTHS[writer]]);
                let value = client.get("contested").unwrap();
                assert!(value == vec![value[0]; LENGTHS[usize::from(value[0])]], "a mix of two values");
            }
        });
    });
}

#[test]
fn a_reply_means_that_earlier_noreply_writes_are_visible_to_others() {
    on_each_server(&[], |server| {
        let (mut writer, mut reader) = (server.client(), server.client());
        let keys = numbered("k", 50);
        for round in 0..200 {
            let items: Vec<_> =
                keys.iter().map(|key| (key.clone(), round.to_string().into_bytes())).collect();
            writer.set_all(items.clone());
            assert_eq!(reader.get_many(&keys), items);
        }
    });
}
