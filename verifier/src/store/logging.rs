//! A run's records, logged in one transaction with all that they spend. So no host can roll a use back.

use std::collections::BTreeSet;
use std::sync::Arc;

use cloister_attestation::Timestamp;
use cloister_identity::{Did, Hashed, Signed};
use cloister_ledger::{Event, RunTerms};
use cloister_policies::{Label, Tag};
use cloister_protocol::Failure;
use cloister_protocol::approval::Question;
use cloister_protocol::kept::{Kept, Key};
use cloister_protocol::record::{Lease, Record};
use cloister_protocol::verifier::{Declined, Standing};

use super::sql::Database;
use super::{Mandate, Store, budgets, captures, grants, history, index, kept, questions, runs};
use crate::Error;
use crate::master_key::MasterKey;

pub struct Logging {
    pub mandate: Mandate,
    pub sandbox: Did,
    pub run: Arc<RunTerms>,
    /// The grants as the sandbox knows them.
    pub known: Arc<Standing>,
    pub records: Vec<Signed<Record>>,
    /// Those that the records mention, and that are not yet indexed under this run.
    pub subjects: Vec<String>,
    pub act: Act,
    pub time: Timestamp,
}

/// What the last record needs done.
pub enum Act {
    None,
    Open(Box<Lease>, Label),
    Ask(Box<Hashed<Question>>),
    Declassify(Vec<Tag>, u32),
    Keep { keys: Vec<(Kept, Key)>, ends: bool },
    UseUp(Kept),
    Capture(Vec<u8>, BTreeSet<String>),
}

impl Store {
    /// Gives the grants as they now stand, and whether the records were logged.
    pub async fn log_records(&self, logging: Logging) -> Result<(Standing, Result<(), Declined>), Error> {
        let key = self.master_key.clone();
        self.write(move |database| {
            let Logging { mandate: Mandate { owner, .. }, sandbox, run, .. } = &logging;
            let before = grants::standing(database, &key, owner, *sandbox, run)?;
            if let Err(declined) = logging.act(database, &key, &before)? {
                return Ok((before, Err(declined)));
            }
            // A run whose key has been erased must not be found again by its people.
            if !logging.subjects.is_empty() && runs::pseudonym_key(database, &key, owner, *sandbox)?.is_some() {
                index::mention(database, &key, (owner, *sandbox), &logging.subjects)?;
            }
            let events = logging.records.iter().cloned().map(Event::Record).collect();
            database.log(owner, (*sandbox).into(), events, logging.time)?;
            let spent_a_use = matches!(logging.act, Act::Open(..));
            Ok((if spent_a_use { grants::standing(database, &key, owner, *sandbox, run)? } else { before }, Ok(())))
        })
        .await
    }
}

impl Logging {
    /// Whatever declines does so before anything is written.
    fn act(&self, database: &Database, key: &MasterKey, standing: &Standing) -> Result<Result<(), Declined>, Error> {
        let (owner, policy, now) = (&self.mandate.owner, &self.run.policy, self.time.unix());
        // After a revocation a run can still report what it has sent and seal its log, but no more.
        if !matches!(self.act, Act::None) {
            self.mandate.check(database)?;
        }
        match &self.act {
            Act::None => {}
            Act::Keep { keys, ends } => {
                let kept = kept::keep(database, key, &self.mandate, (keys, *ends), self.time)?;
                return Ok(kept.map_err(|why| Declined::Unkept(Failure::new(why))));
            }
            Act::UseUp(state) => kept::use_up(database, &self.mandate, state)?,
            Act::Capture(content, about) => captures::add(database, key, (owner, self.sandbox), content, about)?,
            // The approver may have been denied since.
            Act::Ask(_) if standing.grants != self.known.grants => return Ok(Err(Declined::Stale)),
            Act::Ask(question) => questions::add(
                database,
                key,
                (&self.mandate, self.sandbox),
                question,
                now + u64::from(policy.asks().seconds),
            )?,
            Act::Declassify(tags, millibits) => {
                return budgets::spend(database, key, owner, policy.budgets(), tags, *millibits);
            }
            Act::Open(lease, label) => {
                let cited =
                    grants::cited(lease, &self.run, standing, now).filter(|_| standing.grants == self.known.grants);
                let Some(cited) = cited else { return Ok(Err(Declined::Stale)) };
                grants::spend(database, owner, self.sandbox, &cited, lease.bound.requests)?;
                lease.approval.map(|question| questions::spend(database, self.sandbox, question)).transpose()?;
                policy
                    .parties()
                    .get(&lease.party)
                    .map(|party| history::tell(database, key, owner, party, label))
                    .transpose()?;
            }
        }
        Ok(Ok(()))
    }
}
