//! Marks the points at which it matters that a thread can be descheduled.
//!
//! The simulation runs other shards and clients there. In a release build a point is nothing.

use std::cell::RefCell;
use std::rc::Rc;

thread_local! {
    static HOOK: RefCell<Option<Rc<dyn Fn()>>> = const { RefCell::new(None) };
}

pub fn set_hook(hook: Option<Rc<dyn Fn()>>) {
    HOOK.set(hook);
}

#[inline(always)]
pub fn point() {
    if cfg!(debug_assertions)
        && let Some(hook) = HOOK.with_borrow(Option::clone)
    {
        hook();
    }
}
