//! Requests that wait for approval. A question holds private data, so it is sealed, and kept only while it is open.

use cloister_attestation::Timestamp;
use cloister_identity::{Did, Digest, Hashed, Signed};
use cloister_ledger::Event;
use cloister_protocol::approval::{Answer, Question};
use rusqlite::{Connection, params};

use super::{Store, execute, json, keys, ledger, select, select_json};
use crate::Error;
use crate::api::Waiting;
use crate::master_key::{MasterKey, Sealed};

impl Store {
    /// Oldest first.
    pub async fn waiting(&self, owner: String, time: Timestamp) -> Result<Vec<Waiting>, Error> {
        let query = "SELECT digest, expires FROM questions WHERE owner = ? AND sealed IS NOT NULL AND expires >= ? ORDER BY rowid";
        let read = |row: &rusqlite::Row<'_>| {
            Ok(Waiting {
                id: Digest(row.get(0)?),
                expires: Timestamp::from_unix(row.get::<_, i64>(1)?.cast_unsigned()),
            })
        };
        self.call(move |database| select(database, query, params![owner, time.unix().cast_signed()], read)).await
    }

    pub async fn question(&self, owner: String, id: Digest, time: Timestamp) -> Result<Hashed<Question>, Error> {
        let key = self.master_key.clone();
        self.call(move |database| {
            let query =
                "SELECT sealed FROM questions WHERE owner = ? AND digest = ? AND sealed IS NOT NULL AND expires >= ?";
            let sealed = select(database, query, params![owner, id.0, time.unix().cast_signed()], |row| {
                Ok(Sealed(row.get(0)?))
            })?
            .pop();
            key.open_json(&("question", &owner, id), &sealed.ok_or(Error::NotWaiting)?)
        })
        .await
    }

    /// The signature must have been verified. The first answer stands.
    pub async fn answer(
        &self,
        owner: String,
        signed: Signed<Answer>,
        answer: Answer,
        time: Timestamp,
    ) -> Result<(), Error> {
        let signer = self.key.clone();
        self.write(move |database| {
            if keys::find(database, &owner, signed.alleged_signer())?.is_some_and(|key| key.revoked.is_some()) {
                return Err(Error::KeyRevoked(signed.alleged_signer()));
            }
            let update = "UPDATE questions SET sealed = NULL, answer = ?, approves = ?
                WHERE owner = ? AND digest = ? AND sealed IS NOT NULL AND expires >= ?";
            if execute(
                database,
                update,
                params![json(&signed), answer.approved, owner, answer.question.0, time.unix().cast_signed()],
            )? == 0
            {
                return Err(Error::NotWaiting);
            }
            ledger::append(database, &signer, &owner, vec![Event::Answered(signed)], time)
        })
        .await
    }

    pub async fn answer_to(&self, sandbox: Did, question: Digest) -> Result<Option<Signed<Answer>>, Error> {
        let query = "SELECT answer FROM questions WHERE sandbox = ? AND digest = ? AND answer IS NOT NULL";
        self.call(move |database| Ok(select_json(database, query, params![sandbox.to_string(), question.0])?.pop()))
            .await
    }

    /// Those of a run that has ended, and any that a verifier which crashed has left.
    pub async fn withdraw_questions(&self, sandbox: Did) -> Result<(), Error> {
        let delete = "DELETE FROM questions WHERE sandbox = ? OR expires < unixepoch() - 3600";
        self.call(move |database| execute(database, delete, [sandbox.to_string()]).map(drop)).await
    }
}

pub fn add(
    database: &Connection,
    key: &MasterKey,
    owner: &str,
    sandbox: Did,
    question: &Hashed<Question>,
    expires: u64,
) -> Result<(), Error> {
    let sealed = key.seal_json(&("question", owner, question.digest()), question);
    let row = params![question.digest().0, owner, sandbox.to_string(), expires.cast_signed(), sealed.0];
    execute(database, "INSERT INTO questions VALUES (?, ?, ?, ?, ?, NULL, 0)", row).map(drop)
}

pub fn spend(database: &Connection, sandbox: Did, question: Digest) -> Result<(), Error> {
    match execute(
        database,
        "DELETE FROM questions WHERE sandbox = ? AND digest = ? AND approves",
        params![sandbox.to_string(), question.0],
    )? {
        0 => Err(Error::bad_request("a lease cites an approval that was not given, or has been used")),
        _ => Ok(()),
    }
}
