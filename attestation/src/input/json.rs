//! JSON input: Intel's answers as they are served, a collateral bundle, or a list of encoded parts.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Evidence, add_issue, unrecognised};
use crate::bytes::{Hex, damaged, printable};
use crate::verdict::Fault;

/// The members of every form that we know. The bundle is the `QuoteCollateralV3` of the dcap-qvl library.
#[derive(Deserialize)]
struct Known<'a> {
    #[serde(borrow, rename = "tcbInfo")]
    served_tcb_info: Option<&'a RawValue>,
    #[serde(borrow, rename = "enclaveIdentity")]
    served_qe_identity: Option<&'a RawValue>,
    signature: Option<Hex<64>>,

    tcb_info: Option<String>,
    tcb_info_signature: Option<Hex<64>>,
    tcb_info_issuer_chain: Option<String>,
    qe_identity: Option<String>,
    qe_identity_signature: Option<Hex<64>>,
    qe_identity_issuer_chain: Option<String>,
    root_ca_crl: Option<String>,
    pck_crl: Option<String>,
    pck_crl_issuer_chain: Option<String>,
}

impl Evidence {
    /// Each CRL and document, written afresh so that nothing that came with it is kept.
    pub(crate) fn collateral_parts(&self) -> Vec<Vec<u8>> {
        let bundled = |key: &str, signed: &[u8]| {
            let (signature, json) = signed.split_at(size_of::<Hex<64>>());
            let members = [
                (key.into(), String::from_utf8_lossy(json).into()),
                (format!("{key}_signature"), hex::encode(signature)),
            ];
            serde_json::Value::from_iter::<[(String, String); 2]>(members).to_string().into_bytes()
        };
        let infos = self.tcb_infos.iter().map(|signed| bundled("tcb_info", signed));
        let identities = self.qe_identities.iter().map(|signed| bundled("qe_identity", signed));
        self.crls.iter().cloned().chain(infos).chain(identities).collect()
    }

    pub(super) fn read_json(&mut self, text: &str, depth: usize) -> Result<(), Fault> {
        if text.trim_start().starts_with('[') {
            let parts: Vec<String> = serde_json::from_str(text).map_err(|_| unrecognised())?;
            return parts.iter().try_for_each(|part| {
                self.count(&[])?;
                self.read(part.as_bytes(), depth + 1).map_err(|fault| within("list of parts", fault))
            });
        }
        let known: Known<'_> = serde_json::from_str(text).map_err(|error| {
            let ours = ["\"tcbInfo\"", "\"enclaveIdentity\"", "_issuer_chain\""].iter().any(|key| text.contains(key));
            if ours { damaged("collateral", printable(&error.to_string())) } else { unrecognised() }
        })?;
        let served = |json: Option<&RawValue>| json.map(|json| (compact(json.get()), known.signature));
        let tcb_info = served(known.served_tcb_info).or(known.tcb_info.map(|json| (json, known.tcb_info_signature)));
        let identity =
            served(known.served_qe_identity).or(known.qe_identity.map(|json| (json, known.qe_identity_signature)));
        if tcb_info.is_none() && identity.is_none() {
            return Err(unrecognised());
        }
        for (issues, document, what) in
            [(&mut self.tcb_infos, tcb_info, "TCB infos"), (&mut self.qe_identities, identity, "QE identities")]
        {
            if let Some((json, signature)) = document {
                let signature = signature.ok_or_else(|| damaged("collateral", "a document has no signature"))?;
                add_issue(issues, &[&signature[..], json.as_bytes()].concat(), what)?;
            }
        }
        let mut chains = vec![known.tcb_info_issuer_chain, known.qe_identity_issuer_chain, known.pck_crl_issuer_chain];
        chains.dedup();
        chains.iter().flatten().try_for_each(|chain| self.read_pem(chain.as_bytes()))?;
        [known.root_ca_crl, known.pck_crl].iter().flatten().try_for_each(|crl| match hex::decode(crl) {
            Ok(der) => self.read_der(&der),
            Err(_) => self.read(crl.as_bytes(), depth + 1).map_err(|fault| within("collateral", fault)),
        })
    }
}

/// Once part of a container is taken in, the rest must not pass for an unrelated file.
fn within(container: &str, fault: Fault) -> Fault {
    match fault.reason {
        crate::Reason::UnrecognisedInput => damaged(container, "one of its members is not evidence"),
        _ => fault,
    }
}

/// Intel signs JSON with no white space, so this undoes a pretty-printer. The result is what is verified and read.
fn compact(json: &str) -> String {
    let (mut quoted, mut escaped) = (false, false);
    let mut compact = json.to_owned();
    compact.retain(|letter| {
        quoted ^= letter == '"' && !escaped;
        escaped = letter == '\\' && !escaped;
        quoted || !letter.is_ascii_whitespace()
    });
    compact
}
