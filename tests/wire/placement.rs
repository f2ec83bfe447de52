//! Which shard gets a new connection.

use std::net::SocketAddr;
use std::process::Command;

use crate::support::{Client, PATIENCE, Port, Server, eventually, in_parallel, program, skip};
use crate::{namespace, on_each_server};

fn connections_by_shard(client: &mut Client, shards: usize) -> Vec<u64> {
    let stats = client.stats_of("shards");
    (0..shards).map(|shard| stats.number(&format!("{shard}:connections"))).collect()
}

#[test]
fn a_connection_goes_to_the_shard_on_whose_cpu_rps_puts_its_packets() {
    let cpus: Vec<_> = core_affinity::get_core_ids().unwrap().iter().map(|cpu| cpu.id).collect();
    let [first @ ..32, second @ ..32, ..] = cpus[..] else { return skip("RPS, without two low CPUs") };
    if !namespace::enter() {
        return;
    }
    namespace::ip("address add 192.0.2.1/32 dev lo");
    let port = Port::reserve_on([192, 0, 2, 1].into()).unwrap();
    let (address, mut command): (SocketAddr, _) = (port.address(), Command::new(program()));
    command.args(["-l", &address.to_string(), "-t", "2", "--cpus", &format!("{first},{second}")]);
    let mut server = Server::spawn_exactly(&mut command, port);
    server.wait_until_serving();
    // A sysfs shows the network of the process that has mounted it.
    let beside_server = |script: &str| {
        let enter = ["-t", &server.pid().to_string(), "-n", "unshare", "-m", "sh", "-ec"];
        let script = format!("mount -t sysfs sysfs /sys; {script}");
        assert!(Command::new("nsenter").args(enter).arg(&script).status().unwrap().success(), "{script}");
    };
    in_parallel(1, |_| {
        assert!(namespace::enter());
        namespace::ip(&format!("link add near type veth peer name far netns {}", server.pid()));
        namespace::ip("address add 192.0.2.2/24 dev near");
        namespace::ip("link set near up");
        beside_server("ip link set far up; ip route add 192.0.2.2 dev far");
        // The first two show the server that there is a queue for each shard.
        for (pass, shard) in [0, 1, 1, 0, 1, 0].into_iter().enumerate() {
            beside_server(&format!(
                "echo {:x} > /sys/class/net/far/queues/rx-0/rps_cpus",
                1u32 << cpus[shard]
            ));
            let mut client = Client::connect(address);
            assert!(connections_by_shard(&mut client, 2)[shard] == 1 || pass < 2, "pass {pass}");
            client.send("quit\r\n");
            client.read_until_closed();
        }
    });
}

#[test]
fn under_napi_ids_connections_from_no_queue_go_round_the_shards() {
    on_each_server(&["-N", "3"], |server| {
        let mut clients: Vec<_> = (0..6).map(|_| server.client()).collect();
        eventually(PATIENCE, || connections_by_shard(&mut clients[0], 3) == [2, 2, 2]);
        assert_eq!(clients[0].stat("round_robin_fallback"), clients[0].stat("total_connections"));
        assert_eq!(clients[0].stats_of("settings").number("num_napi_ids"), 3);
    });
}

/// A client that has no company is served by the shard that has accepted it.
#[test]
fn the_shards_take_turns_at_accepting() {
    const EACH: u64 = 128;
    on_each_server(&[], |server| {
        for _ in 0..3 * EACH {
            let mut client = server.client();
            client.send("quit\r\n");
            client.read_until_closed();
        }
        let stats = server.client().stats_of("shards");
        for shard in 0..3 {
            assert!(stats.number(&format!("{shard}:requests")).abs_diff(EACH) <= 2, "{stats:?}");
        }
    });
}
