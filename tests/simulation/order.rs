//! Checks that the operations on all keys fit in one order, which keeps each connection's own.
//!
//! It needs traffic in which each key has one writer at a time, each value is new, and nothing is
//! removed. Then every read names the write that it follows and the write that it precedes. With
//! the order of each connection and that of real time these make a graph, and the history is
//! linearizable exactly if the graph has no cycle.

use std::collections::HashMap;

use crate::model::{Action, Digest, Operation, Reply};

/// `history` has each connection's operations in the order sent. On failure, describes a cycle.
pub fn check(history: &[(u32, Operation)]) -> Result<(), String> {
    let value_read = |operation: &Operation| match operation.reply {
        Reply::Yes(sight) => sight.value,
        _ => None,
    };
    let seen: HashMap<_, _> =
        history.iter().filter_map(|(key, read)| Some(((*key, value_read(read)?), ()))).collect();
    let took_effect = |(key, operation): &&(u32, Operation)| match (operation.action, operation.reply) {
        (Action::Write { value, .. }, Reply::InDoubt) => seen.contains_key(&(*key, value)),
        (Action::Write { .. }, _) => true,
        (_, reply) => reply == Reply::Missing || value_read(operation).is_some(),
    };
    let history: Vec<_> = history.iter().filter(took_effect).collect();

    // The nodes are the operations, and after them one for each call or return in the order of time.
    let mut moments: Vec<_> = history.iter().flat_map(|(_, it)| [it.called, it.returned]).collect();
    moments.sort_unstable();
    let node_at = |moment| history.len() + moments.partition_point(|&other| other < moment);
    let mut edges: Vec<_> =
        (history.len() + 1..history.len() + moments.len()).map(|node| (node - 1, node)).collect();

    // A key's next write by its present value, and a write by the value that it stored.
    let mut overwrites = HashMap::<(u32, Option<Digest>), usize>::new();
    let (mut writes, mut last_write, mut last_of_connection) =
        (HashMap::new(), HashMap::new(), HashMap::new());
    for (node, &&(key, operation)) in history.iter().enumerate() {
        edges.extend([(node_at(operation.called), node), (node, node_at(operation.returned))]);
        edges.extend(last_of_connection.insert(operation.connection, node).map(|earlier| (earlier, node)));
        if let Action::Write { value, .. } = operation.action {
            assert!(writes.insert((key, value), node).is_none(), "a value was written twice");
            overwrites.insert((key, last_write.insert(key, value)), node);
        }
    }
    for (node, &&(key, operation)) in history.iter().enumerate() {
        if let Action::Read { .. } = operation.action {
            let value = value_read(&operation);
            edges.extend(value.map(|value| (writes[&(key, value)], node)));
            edges.extend(overwrites.get(&(key, value)).map(|&next| (node, next)));
        }
    }

    let Some(cycle) = find_cycle(history.len() + moments.len(), &edges) else { return Ok(()) };
    let describe = |&&(key, Operation { connection, action, reply, .. }): &&_| {
        format!("\nconnection {connection}, key {key}: {action:?} -> {reply:?}")
    };
    Err(cycle.iter().filter_map(|&node| history.get(node)).take(20).map(describe).collect())
}

/// Removes nodes that nothing leads to for as long as there are some. What is left has a cycle.
fn find_cycle(nodes: usize, edges: &[(usize, usize)]) -> Option<Vec<usize>> {
    let (mut successors, mut incoming) = (vec![Vec::new(); nodes], vec![0; nodes]);
    for &(from, to) in edges {
        successors[from].push(to);
        incoming[to] += 1;
    }
    let mut free: Vec<_> = (0..nodes).filter(|&node| incoming[node] == 0).collect();
    while let Some(node) = free.pop() {
        for &next in &successors[node] {
            incoming[next] -= 1;
            free.extend((incoming[next] == 0).then_some(next));
        }
    }
    let left = edges.iter().filter(|&&(from, _)| incoming[from] > 0);
    let predecessors: HashMap<_, _> = left.map(|&(from, to)| (to, from)).collect();
    let mut path = vec![*predecessors.keys().min()?];
    loop {
        let earlier = predecessors[&path[path.len() - 1]];
        match path.iter().position(|&node| node == earlier) {
            Some(start) => return Some(path.drain(start..).rev().collect()),
            None => path.push(earlier),
        }
    }
}

#[test]
fn the_checker_sees_order_across_keys() {
    // A row is a key, a connection, a call, a return, and what happened.
    let cases = [
        ("writes seen in order", true, "0 1 0 9 set=a, 1 1 1 10 set=b, 1 2 2 3 get=b, 0 2 4 5 get=a"),
        ("a write overtakes", false, "0 1 0 9 set=a, 1 1 1 10 set=b, 1 2 2 3 get=b, 0 2 4 5 miss"),
        ("a read overtakes", false, "0 1 2 3 set=a, 1 1 4 5 set=b, 1 2 0 8 get=b, 0 2 1 9 miss"),
        ("the same reads the other way", true, "0 1 2 3 set=a, 1 1 4 5 set=b, 0 2 0 8 miss, 1 2 1 9 get=b"),
        ("neither sees the other's write", false, "0 1 0 4 set=a, 1 1 1 5 miss, 1 2 2 6 set=b, 0 2 3 7 miss"),
    ];
    for (name, is_possible, rows) in cases {
        let parse = |row: &str| (row[..1].parse().unwrap(), Operation::parse(&row[2..]));
        assert_eq!(check(&rows.split(", ").map(parse).collect::<Vec<_>>()).is_ok(), is_possible, "{name}");
    }
}
