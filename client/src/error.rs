use std::io;
use std::time::Duration;

use cloister_policies::{PartyName, SecretName, Tag};
use cloister_protocol::Failure;
use cloister_protocol::order::Refusal;
use cloister_protocol::peer::Rebuff;
use cloister_verifier::api::Problem;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(
        "the policy gives the secret {0} to no party; add it to a party's secrets, as {{ {0} = \"Authorization\" }}"
    )]
    UnusedSecret(SecretName),
    #[error("the value of the secret {0} is also in {1}, where the agent could read it; take it out of there")]
    ExposedSecret(SecretName, String),
    #[error("the policy needs a parameter, and {0}")]
    Parameter(cloister_policies::Invalid),
    #[error("two files are both called {0}; rename one")]
    RepeatedName(String),
    #[error("the code and data take {needed_mib} MiB, and this sandbox holds {room_mib} MiB; raise --memory")]
    TooLarge { needed_mib: u64, room_mib: u32 },
    #[error("{0:?} is not a host's URL; write it as http://host:port or https://host")]
    HostUrl(String),
    #[error("cannot reach the host at {url}: {cause}; check the URL, and that `cloister host serve` is running there")]
    HostUnreachable { url: String, cause: String },
    #[error("the host refused: {message}")]
    HostRefused { code: cloister_protocol::host_api::Code, message: String, retry_after: Option<Duration> },
    #[error(transparent)]
    Verifier(Problem),
    #[error("cannot use the verifier: {0}")]
    VerifierSettings(String),
    #[error("cannot reach the verifier {place}: {cause}")]
    VerifierUnreachable { place: String, cause: String },
    #[error("the secret {0} has no value here or in the verifier; export it, or store it with `cloister secret add`")]
    UnknownSecret(SecretName),
    #[error("cannot write the bundle: {0}")]
    Export(io::Error),
    #[error("the verdict on the sandbox is not the verifier's, or not about this connection; nothing was sent")]
    Verdict,
    #[error(
        "the sandbox is already claimed by someone else, so nothing was sent to it; run again, or use another host"
    )]
    AlreadyClaimed,
    #[error("the sandbox failed: {0}")]
    Sandbox(#[from] Failure),
    #[error("the sandbox ended before its run did ({0}); run `cloister doctor` on the host, or raise --memory")]
    Lost(String),
    #[error(
        "the sandbox has not answered for {seconds} seconds ({host_says}); on a slow or busy host, raise --patience",
        seconds = patience.as_secs()
    )]
    Silent { patience: Duration, host_says: String },
    #[error("the agent's own credential cannot be issued: {0}")]
    Credential(cloister_identity::credential::Invalid),
    #[error("a server gets its files from the vault, since each conversation starts afresh; use --vault for {0}")]
    InputForServer(String),
    #[error("the policy has no attested peer {0} with a url; add one with `cloister peer add`")]
    UnknownPeer(PartyName),
    #[error("no channel to the peer: {0}")]
    Peer(#[from] Rebuff),
    #[error("cannot reach the peer at {0}: {1}; check that `cloister agent serve` is running there")]
    PeerUnreachable(String, String),
    #[error("{0} may not go to {1}; list it under [allow], with no limit on its uses")]
    Ungranted(Tag, PartyName),
    #[error("the request's tags cannot be used: {0}")]
    Tags(String),
    #[error("the agent took the request, and gave no valid receipt for it")]
    NoReceipt,
    #[error("the agent took the request, but its receipt cannot be kept: {0}")]
    Receipts(io::Error),
    #[error("cannot keep the run's output: {0}")]
    Output(io::Error),
    #[error("{0}")]
    Unusable(String),
    #[error("there is no sandbox {id}{}", why.as_ref().map_or("; it was killed, or never made".into(), |why| format!(" any more: {why}")))]
    NoSuchSandbox { id: String, why: Option<String> },
    #[error("the sandbox was paused or ended before it had answered")]
    CutShort,
    #[error("the sandbox {0} is paused; resume it first")]
    Paused(String),
    #[error("{}", printable(&.0.message))]
    Order(#[from] Refusal),
    #[error("cannot use the paused sandboxes in {}: {}", .0.display(), .1)]
    Shelf(std::path::PathBuf, io::Error),
    #[error("interrupted; the sandbox has been stopped")]
    Interrupted,
}

/// Every other I/O is on the connection to the sandbox.
impl From<io::Error> for Error {
    fn from(cause: io::Error) -> Self {
        Self::Lost(printable(&cause.to_string()))
    }
}

/// For words that the host chose, and that will reach a terminal.
pub(crate) fn printable(text: &str) -> String {
    text.chars().filter(|character| !character.is_control()).take(600).collect()
}

pub(crate) fn root_cause(error: &dyn std::error::Error) -> String {
    printable(&std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string())
}
