//! A2A 1.0 and 0.3, over JSON-RPC and REST, as far as something between a client and a server must understand it.
//!
//! A [`Topic`] says which conversation a request belongs to, and a [`Sniffer`] learns the names of conversations from
//! replies. A [`Listing`] makes one list of tasks from several servers. [`card`] publishes and checks agent cards.

pub mod card;

mod listing;
mod object;
mod scanner;
mod sniffer;
mod topic;

pub use listing::{Listing, NotAList};
pub use sniffer::Sniffer;
pub use topic::Topic;

/// The most bytes in the id of a task or a context.
const MAX_ID: usize = 256;

/// A name that a server gave out.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Id {
    Task(String),
    Context(String),
}
