//! What a partition holds, for stats.

use crate::base::holdings::{Holdings, TenantTotals};
use crate::base::tenant::Tenant;
use crate::store::state::Store;
use crate::store::survey::Survey;
use crate::store::tenants::Account;

pub struct ReportView<'a>(pub(super) &'a Store);

impl ReportView<'_> {
    pub fn holdings(&self, with_sizes: bool) -> Holdings {
        let mut holdings = self.0.parts.items.holdings(with_sizes, self.0.now().micros);
        holdings.index_bytes += self.0.parts.housekeeper.evictor().resident() as u64;
        holdings
    }

    fn account(&self, tenant: Tenant) -> Option<&Account> {
        self.0.parts.items.ledger()?.account(tenant)
    }

    /// Tenants share the segments, the index and the queues, so it has nothing on those.
    pub fn tenant_holdings(&self, tenant: Tenant, with_sizes: bool) -> Holdings {
        self.account(tenant).map(|account| account.holdings(with_sizes)).unwrap_or_default()
    }

    pub fn tenant_totals(&self, tenant: Tenant) -> TenantTotals {
        let totals = |it: &Account| TenantTotals {
            items: it.items() as u64,
            bytes: it.bytes() as u64,
            removed: it.removed,
        };
        self.account(tenant).map(totals).unwrap_or_default()
    }

    pub fn start_survey(&self) -> Survey {
        Survey::new(&self.0.parts.items, self.0.now())
    }

    /// Shows `visit` a slice of a sample: keys, with the bytes and items that each stands for. True at the end.
    pub fn survey(&self, survey: &mut Survey, visit: impl FnMut(&[u8], f64, f64)) -> bool {
        survey.run_slice(&self.0.parts.items, self.0.now(), visit)
    }

    /// Reads every item, so it is for tests and the simulation.
    pub fn check_invariants(&self) {
        self.0.parts.items.check_invariants();
    }
}
