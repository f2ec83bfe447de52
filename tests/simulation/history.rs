//! Searches for an order of one key's operations that the model accepts.
//!
//! The order must keep each connection's own, and put an operation that returned before another was
//! called first. This is Wing and Gong's depth-first search with Lowe's memory of dead ends. An
//! operation that only looked is placed as soon as it fits, so only changes make the search branch.

use std::collections::{HashMap, HashSet};
use std::fmt::Write;
use std::hash::BuildHasher;

use foldhash::quality::FixedState;

use crate::model::{Course, Operation, Rules, State};

/// A point at which the search has a choice.
struct Fork {
    state: State,
    placed: usize,
    /// Its part of `choices` starts here and reaches to the end.
    first_choice: usize,
    tried: usize,
}

#[derive(Default)]
pub struct Checker {
    /// A ring of the operations that are not placed yet, in the order of their calls. Its head is
    /// the index after the last.
    next: Vec<usize>,
    previous: Vec<usize>,
    /// The same connection's operation before each, or the head.
    follows: Vec<usize>,
    is_placed: Vec<bool>,
    placed: Vec<usize>,
    /// A hash of the set in `placed`.
    fingerprint: u64,
    choices: Vec<usize>,
    forks: Vec<Fork>,
    visited: HashSet<u64, FixedState>,
    last_by_connection: HashMap<u32, usize, FixedState>,
}

fn hash(value: impl std::hash::Hash) -> u64 {
    FixedState::default().hash_one(value)
}

impl Checker {
    /// On failure, describes the furthest that any order got.
    pub fn check(&mut self, history: &mut [Operation], rules: &Rules) -> Result<(), String> {
        history.sort_by_key(|operation| operation.called);
        self.start(history);
        let (mut state, mut furthest) = (None, (0, None, Vec::new()));
        loop {
            let first_choice = self.choices.len();
            self.place_lookers_and_list_choices(history, &state, rules);
            if self.placed.len() == history.len() {
                return Ok(());
            }
            if self.placed.len() >= furthest.0 {
                (furthest.0, furthest.1) = (self.placed.len(), state);
                self.choices[first_choice..].clone_into(&mut furthest.2);
            }
            if self.visited.insert(self.fingerprint ^ hash(state)) {
                self.choices[first_choice..].sort_by_key(|&index| history[index].returned);
                self.forks.push(Fork { state, placed: self.placed.len(), first_choice, tried: 0 });
            } else {
                self.choices.truncate(first_choice);
            }
            state = self.choose(history, rules).ok_or_else(|| describe(history, &furthest.1, &furthest.2))?;
        }
    }

    fn start(&mut self, history: &[Operation]) {
        let head = history.len();
        self.next.splice(.., (1..=head).chain([0]));
        self.previous.splice(.., [head].into_iter().chain(0..head));
        self.is_placed.splice(.., (0..=head).map(|index| index == head));
        self.last_by_connection.clear();
        let follows = history.iter().enumerate().map(|(index, operation)| {
            self.last_by_connection.insert(operation.connection, index).unwrap_or(head)
        });
        self.follows.splice(.., follows);
        self.placed.clear();
        self.choices.clear();
        self.forks.clear();
        self.visited.clear();
        self.visited.shrink_to(2 * head);
    }

    fn place_lookers_and_list_choices(&mut self, history: &[Operation], state: &State, rules: &Rules) {
        let (mut index, mut first_return) = (self.next[history.len()], None);
        while let Some(operation) = history.get(index)
            && first_return.is_none_or(|returned| operation.called <= returned)
        {
            let is_next_of_its_connection = self.is_placed[self.follows[index]];
            if is_next_of_its_connection
                && operation.only_looked()
                && operation.follow(Course::Run, state, rules) == Some(*state)
            {
                self.place(index);
            } else {
                self.choices.extend(is_next_of_its_connection.then_some(index));
                first_return = Some(operation.returned.min(first_return.unwrap_or(operation.returned)));
            }
            index = self.next[index];
        }
    }

    /// Takes the next way on from the latest fork that has one, and returns the state it leads to.
    fn choose(&mut self, history: &[Operation], rules: &Rules) -> Option<State> {
        loop {
            let fork = self.forks.last_mut()?;
            let (choice, course) = (fork.tried / Course::ALL.len(), fork.tried % Course::ALL.len());
            fork.tried += 1;
            let Some(&index) = self.choices.get(fork.first_choice + choice) else {
                self.choices.truncate(fork.first_choice);
                self.forks.pop();
                continue;
            };
            if let Some(state) = history[index].follow(Course::ALL[course], &fork.state, rules) {
                let placed = fork.placed;
                self.take_back_to(placed);
                self.place(index);
                return Some(state);
            }
        }
    }

    fn place(&mut self, index: usize) {
        let (previous, next) = (self.previous[index], self.next[index]);
        (self.next[previous], self.previous[next], self.is_placed[index]) = (next, previous, true);
        self.placed.push(index);
        self.fingerprint ^= hash(index);
    }

    fn take_back_to(&mut self, placed: usize) {
        for index in self.placed.drain(placed..).rev() {
            let (previous, next) = (self.previous[index], self.next[index]);
            (self.next[previous], self.previous[next], self.is_placed[index]) = (index, index, false);
            self.fingerprint ^= hash(index);
        }
    }
}

fn describe(history: &[Operation], state: &State, stuck: &[usize]) -> String {
    const CONTEXT: usize = 12;
    let mut text = format!("no order gets beyond {state:?}, from which those marked ! cannot go on:");
    let first = stuck.first().map_or(0, |first| first.saturating_sub(CONTEXT));
    for (index, operation) in history.iter().enumerate().skip(first) {
        if index < first + 2 * CONTEXT || stuck.contains(&index) {
            let Operation { connection, called, returned, action, reply } = operation;
            let mark = if stuck.contains(&index) { '!' } else { ' ' };
            let [called, returned] =
                [called, returned].map(|at| format!("{}s/{}", at.second(), at.sequence()));
            _ = write!(
                text,
                "\n{mark} {called} to {returned}, connection {connection}: {action:?} -> {reply:?}"
            );
        }
    }
    text
}

#[test]
fn the_checker_tells_possible_histories_from_impossible_ones() {
    // Each row is for `Operation::parse`.
    let cases = [
        (
            "a read during a write sees either",
            true,
            false,
            "1 0 1 set=a, 1 2 7 set=b, 2 3 4 get=a, 2 5 6 get=b",
        ),
        ("but does not go back", false, true, "1 0 1 set=a, 1 2 7 set=b, 2 3 4 get=b, 3 5 6 get=a"),
        ("a stale read", false, true, "1 0 1 set=a, 1 2 3 set=b, 2 4 5 get=a"),
        ("a value that nobody wrote", false, true, "1 0 1 set=a, 2 0 5 get=b"),
        ("a pipeline keeps its order", false, true, "1 0 4 set=a, 1 1 5 set=b, 2 6 7 get=a"),
        ("two connections need not", true, false, "1 0 4 set=a, 3 1 5 set=b, 2 6 7 get=a"),
        ("an eviction", true, true, "1 0 1 set=a, 2 2 3 miss"),
        ("a lost write", false, false, "1 0 1 set=a, 2 2 3 miss"),
        ("an evicted value comes back", false, true, "1 0 1 set=a, 2 2 3 miss, 2 4 5 get=a"),
        ("an expiry", true, false, "1 0 1 ttl=a, 2 12 13 get=a, 2 20 21 miss"),
        ("an early expiry", false, false, "1 0 1 ttl=a, 2 18 19 miss"),
        ("a late expiry", false, true, "1 0 1 ttl=a, 2 20 21 get=a"),
    ];
    for (name, is_possible, may_evict, rows) in cases {
        let mut history: Vec<_> = rows.split(", ").map(Operation::parse).collect();
        let rules = Rules { may_evict, may_refuse: false, has_unheard_winner: false, value_len_max: 100 };
        assert_eq!(Checker::default().check(&mut history, &rules).is_ok(), is_possible, "{name}");
    }
}
