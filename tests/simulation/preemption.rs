//! Stalls a shard in the middle of a turn, while other shards and clients go on.
//!
//! At each of the server's preemption points, inside a partition or outside, the seed may run further
//! moves before the point returns. Those may be stalled in turn.

use std::cell::RefCell;
use std::rc::Rc;

use shardcached::sys::preemption;

use crate::cluster::Turn;

pub trait Schedule {
    /// Lets somebody move. A shard's turn is only begun, so that it can run without the schedule.
    fn next_move(&mut self) -> Option<Turn>;
    fn end_turn(&mut self, turn: Turn);
    /// For how many moves the shard that has reached a point stands still. Usually none.
    fn stall_moves(&mut self) -> u64;
    fn is_over(&self) -> bool;
}

struct Runner<S> {
    schedule: S,
    moves: u64,
    /// The move at which the innermost stall ends. It ends no later than those around it.
    stalled_until: u64,
}

pub fn run<S: Schedule + 'static>(schedule: S) -> S {
    let runner = Rc::new(RefCell::new(Runner { schedule, moves: 0, stalled_until: u64::MAX }));
    let hooked = Rc::clone(&runner);
    preemption::set_hook(Some(Rc::new(move || stall(&hooked))));
    make_moves(&runner);
    preemption::set_hook(None);
    Rc::into_inner(runner).expect("the hook is gone").into_inner().schedule
}

fn stall<S: Schedule>(runner: &RefCell<Runner<S>>) {
    let outer = {
        let runner = &mut *runner.borrow_mut();
        let until = runner.stalled_until.min(runner.moves + runner.schedule.stall_moves());
        std::mem::replace(&mut runner.stalled_until, until)
    };
    make_moves(runner);
    runner.borrow_mut().stalled_until = outer;
}

fn make_moves<S: Schedule>(runner: &RefCell<Runner<S>>) {
    loop {
        let turn = {
            let runner = &mut *runner.borrow_mut();
            if runner.moves >= runner.stalled_until || runner.schedule.is_over() {
                return;
            }
            runner.moves += 1;
            runner.schedule.next_move()
        };
        if let Some(mut turn) = turn {
            turn.run();
            runner.borrow_mut().schedule.end_turn(turn);
        }
    }
}
