//! The source's end of following: `replicate`.

mod compressed;
mod followers;
mod slices;

pub use followers::{FeedRequest, FeedSlice, Followers, Subscription};
pub use slices::Feeds;
