//! `cloister did`.

mod key;
mod web;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use cloister_identity::{Document, WebDid};
use serde::Serialize;

pub use self::key::KeyOption;
pub use self::web::{Web, https_url};
use crate::values::now;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the did:key of this home's owner, or of a key file
    Show(KeyOption),
    /// Make a key file, and print its did:key
    New { file: PathBuf },
    /// Print a signed did:wba or did:web document for your web server
    Document(Publish),
    /// Print the document of a did:key, did:web or did:wba, once it has been checked
    Resolve {
        did: String,
        #[command(flatten)]
        web: Web,
    },
}

#[derive(clap::Args)]
pub struct Publish {
    /// The host and folder that it will be served from, such as example.com/agents/travel
    location: String,
    #[arg(long, value_enum, default_value = "wba")]
    method: Method,
    /// A service to list, such as AgentDescription=https://example.com/ad.json
    #[arg(long, value_name = "TYPE=URL", value_parser = service)]
    service: Vec<(String, String)>,
    #[command(flatten)]
    key: KeyOption,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Method {
    /// The DID holds the key's thumbprint, so the server cannot swap the key
    Wba,
    /// The DID outlasts a change of key, and whoever controls the server controls it
    Web,
}

impl Command {
    pub fn run(self) -> Result<ExitCode> {
        match self {
            Self::Show(key) => writeln!(io::stdout(), "{}", key.load()?.did())?,
            Self::New { file } => writeln!(io::stdout(), "{}", key::make(&file)?.did())?,
            Self::Document(publish) => publish.run()?,
            Self::Resolve { did, web } => match web.resolve(did.trim())? {
                Ok(document) => print_indented(document.json())?,
                Err(fault) => {
                    eprintln!("cloister: refused: {fault}");
                    return Ok(ExitCode::FAILURE);
                }
            },
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Publish {
    fn run(&self) -> Result<()> {
        let location = self.location.trim().trim_start_matches("https://").trim_end_matches('/');
        ensure!(!location.contains("://"), "DID documents are served over HTTPS only; write example.com/folder");
        ensure!(!location.ends_with("did.json"), "give the host and folder only, without did.json or .well-known");
        let (key, parts) = (self.key.load()?, location.split('/').collect::<Vec<_>>());
        let did = match self.method {
            Method::Wba => WebDid::wba(parts[0], &parts[1..], &key.did())?,
            Method::Web => WebDid::web(parts[0], &parts[1..])?,
        };
        let services: Vec<_> = self.service.iter().map(|(kind, url)| (kind.as_str(), url.as_str())).collect();
        print_indented(&Document::publish(&did, &key, &services, now().unix()))?;
        eprintln!("cloister: this is the document of {did}; serve it at {}", did.document_url());
        Ok(())
    }
}

/// Indented, and with the control characters that JSON lets stand written as escapes, since terminals obey some.
pub fn print_indented(value: &impl Serialize) -> Result<()> {
    let spell = |letter: char| match letter {
        '\u{7f}'..='\u{9f}' => format!("\\u{:04x}", u32::from(letter)),
        _ => letter.into(),
    };
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string_pretty(value)?.chars().map(spell).collect::<String>())?)
}

fn service(text: &str) -> Result<(String, String), &'static str> {
    let pair = text.split_once('=').filter(|(kind, url)| !kind.is_empty() && reqwest::Url::parse(url).is_ok());
    pair.map(|(kind, url)| (kind.into(), url.into()))
        .ok_or("write a type and a URL, such as Agent=https://example.com/")
}
