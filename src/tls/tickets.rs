//! Session tickets that are good only in the period in which they were issued.
//!
//! A resumed session shows no certificate and earns a new ticket. So without periods, a client whose
//! certificate has expired could go on connecting for ever.

use std::sync::Arc;

use rustls::pki_types::UnixTime;
use rustls::server::ProducesTickets;

const PERIOD_SECONDS: u64 = 6 * 60 * 60;

#[derive(Debug)]
pub struct PeriodicTickets {
    tickets: Arc<dyn ProducesTickets>,
    now: fn() -> UnixTime,
}

impl PeriodicTickets {
    pub fn new(tickets: Arc<dyn ProducesTickets>) -> Self {
        Self { tickets, now: UnixTime::now }
    }

    fn period(&self) -> [u8; 8] {
        ((self.now)().as_secs() / PERIOD_SECONDS).to_le_bytes()
    }
}

impl ProducesTickets for PeriodicTickets {
    fn enabled(&self) -> bool {
        self.tickets.enabled()
    }

    fn lifetime(&self) -> u32 {
        self.tickets.lifetime().min(PERIOD_SECONDS as u32)
    }

    fn encrypt(&self, session: &[u8]) -> Option<Vec<u8>> {
        self.tickets.encrypt(&[&self.period(), session].concat())
    }

    fn decrypt(&self, ticket: &[u8]) -> Option<Vec<u8>> {
        self.tickets.decrypt(ticket)?.strip_prefix(&self.period()).map(<[u8]>::to_vec)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_ticket_ends_with_its_period() {
        #[allow(deprecated, reason = "rustls deprecates ring for lacking post-quantum key exchange")]
        let mut tickets = PeriodicTickets::new(rustls::crypto::ring::Ticketer::new().unwrap());
        tickets.now = || UnixTime::since_unix_epoch(Duration::from_secs(PERIOD_SECONDS - 1));
        let ticket = tickets.encrypt(b"session").unwrap();
        assert_eq!(tickets.decrypt(&ticket).unwrap(), b"session");
        tickets.now = || UnixTime::since_unix_epoch(Duration::from_secs(PERIOD_SECONDS));
        assert_eq!(tickets.decrypt(&ticket), None);
    }
}
