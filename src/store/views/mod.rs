//! The narrow part of a [`Store`] that each kind of caller needs. A view lasts no longer than a stay.

mod compression;
mod flash;
mod forms;
mod housekeeping;
mod reports;
mod transfer;

use self::compression::CompressionView;
pub use self::compression::Effort;
use self::flash::FlashView;
use self::forms::FormsView;
pub use self::forms::{NoRoom, Obstacle};
use self::housekeeping::HousekeepingView;
use self::reports::ReportView;
pub use self::transfer::Portable;
use self::transfer::TransferView;
use super::state::Store;

impl Store {
    #[inline(always)]
    pub fn housekeeping(&mut self) -> HousekeepingView<'_> {
        HousekeepingView(self)
    }

    #[inline(always)]
    pub fn forms(&mut self) -> FormsView<'_> {
        FormsView(self)
    }

    pub fn compression(&mut self) -> CompressionView<'_> {
        CompressionView(self)
    }

    pub fn flash(&mut self) -> FlashView<'_> {
        FlashView(self)
    }

    #[inline(always)]
    pub fn transfer(&mut self) -> TransferView<'_> {
        TransferView(self)
    }

    pub fn reports(&self) -> ReportView<'_> {
        ReportView(self)
    }
}
