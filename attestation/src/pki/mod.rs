//! Certificates, revocation lists and the paths between them.

mod certificate;
mod chain;
mod crl;
mod signed;

pub(crate) use certificate::Certificate;
pub(crate) use chain::{Chain, Trust};
pub(crate) use crl::Crl;
pub(crate) use signed::{Scheme, Signed, verifies};

use crate::time::{Timestamp, Validity};
use crate::verdict::{Fault, require};

/// Of several issues of one piece of collateral, the one to judge by: the highest `rank` that is in date.
pub(crate) fn current<T, R: Ord>(
    issues: impl IntoIterator<Item = T>,
    validity: impl Fn(&T) -> Validity,
    rank: impl Fn(&T) -> R,
    now: Timestamp,
) -> Option<T> {
    issues.into_iter().max_by_key(|issue| (validity(issue).contains(now), rank(issue), validity(issue).from))
}

pub(crate) fn collateral_in_date(what: &str, Validity { from, until }: Validity, now: Timestamp) -> Result<(), Fault> {
    require!(
        from <= now,
        CollateralNotYetValid,
        "the {what} was issued at {from}, after {now}; check the clock, or use the collateral of that time"
    );
    require!(
        now <= until,
        CollateralExpired,
        "the {what} expired at {until}, before {now}; get a current one, or judge old evidence at its own time (--at)"
    );
    Ok(())
}
