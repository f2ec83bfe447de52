//! The order in which waiting connections get their rounds.
//!
//! Tenants take turns, and each one's connections go oldest first. So one with a thousand busy connections
//! delays another's request by one round, not by a thousand.

use std::collections::VecDeque;

use crate::base::tenant::Tenant;
use crate::shard::context::ConnectionId;

#[derive(Default)]
pub struct RoundQueue {
    /// By tenant.
    lanes: Vec<VecDeque<ConnectionId>>,
    /// Those whose lanes are not empty, the next one first.
    turns: VecDeque<Tenant>,
    len: usize,
    /// While the flash tier is behind, the writers that would be in the lanes.
    throttled: Option<Vec<(Tenant, ConnectionId)>>,
}

impl RoundQueue {
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn contains(&self, id: ConnectionId) -> bool {
        self.lanes.iter().any(|lane| lane.contains(&id))
    }

    pub fn push(&mut self, tenant: Tenant, id: ConnectionId) {
        if tenant.index() >= self.lanes.len() {
            self.lanes.resize_with(tenant.index() + 1, VecDeque::new);
        }
        let lane = &mut self.lanes[tenant.index()];
        if lane.is_empty() {
            self.turns.push_back(tenant);
        }
        lane.push_back(id);
        self.len += 1;
    }

    pub fn pop(&mut self) -> Option<ConnectionId> {
        let tenant = self.turns.pop_front()?;
        let lane = &mut self.lanes[tenant.index()];
        if lane.len() > 1 {
            self.turns.push_back(tenant);
        }
        self.len -= 1;
        lane.pop_front()
    }

    /// `None` if it is not there.
    pub fn remove(&mut self, tenant: Tenant, id: ConnectionId) -> Option<ConnectionId> {
        let lane = self.lanes.get_mut(tenant.index())?;
        lane.remove(lane.iter().position(|&queued| queued == id)?);
        self.turns.retain(|&other| other != tenant || !lane.is_empty());
        self.len -= 1;
        Some(id)
    }

    #[inline]
    pub fn is_throttling(&self) -> bool {
        self.throttled.is_some()
    }

    /// When it ends, those that were held back join the queue.
    pub fn set_throttling(&mut self, is_on: bool) {
        if is_on {
            self.throttled.get_or_insert_default();
        } else {
            self.throttled.take().into_iter().flatten().for_each(|(tenant, id)| self.push(tenant, id));
        }
    }

    pub fn hold_back(&mut self, tenant: Tenant, id: ConnectionId) {
        self.throttled.get_or_insert_default().push((tenant, id));
    }

    pub fn has_held_back(&self) -> bool {
        self.throttled.as_ref().is_some_and(|throttled| !throttled.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tenants_take_turns_however_many_connections_they_have() {
        let mut queue = RoundQueue::default();
        for (tenant, id) in [(2, 20), (2, 21), (2, 22), (2, 23), (0, 1), (1, 10), (0, 2)] {
            queue.push(Tenant(tenant), id);
        }
        assert_eq!([queue.remove(Tenant(1), 10), queue.remove(Tenant(1), 10)], [Some(10), None]);
        assert_eq!(queue.len(), 6);
        assert_eq!(std::iter::from_fn(|| queue.pop()).collect::<Vec<_>>(), [20, 1, 21, 2, 22, 23]);
    }
}
