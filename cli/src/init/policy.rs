//! A starting policy for what a survey found.

use std::collections::BTreeSet;
use std::path::Path;

use cloister_policies::{Policy, SecretName, source};

use super::entry::PORT;
use super::survey::Survey;
use crate::files::shown;
use crate::policy::import;

const AZURE: &[&str] = &["AzureOpenAI", "AsyncAzureOpenAI", "AzureChatOpenAI", "AZURE_OPENAI_API_KEY"];
const OPENAI: &[&str] = &["OpenAI", "AsyncOpenAI", "ChatOpenAI", "OPENAI_API_KEY"];
const ANTHROPIC: &[&str] = &["anthropic", "langchain_anthropic", "ANTHROPIC_API_KEY"];
const LANGSMITH: &[&str] = &["langsmith", "LANGSMITH_API_KEY", "LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"];
const POSTGRES: &[&str] = &["postgres", "postgresql", "psycopg", "psycopg2", "asyncpg", "PGHOST"];

/// Its text, and the secrets that it places.
pub fn draft(folder: &Path, survey: &Survey, listens: bool) -> (String, BTreeSet<SecretName>) {
    let mut text = "# A starting point: read every line before you trust it with real data.\n".to_owned();
    let (mut recipients, mut secrets) = (vec!["caller"], BTreeSet::new());
    let is_azure = survey.mentions(AZURE);
    // The Agents SDK calls OpenAI without naming it.
    let has_agents_sdk = survey.code.values().any(|code| code.contains("from agents import"));
    let is_openai = survey.mentions(OPENAI) || !is_azure && (has_agents_sdk || survey.mentions(&["openai"]));
    for (is_used, preset, secret, rest) in [
        (is_openai, "openai", "OPENAI_API_KEY", ""),
        (
            is_azure,
            "azure-openai",
            "AZURE_OPENAI_API_KEY",
            "url = \"https://RESOURCE.openai.azure.com\"    # name yours\n",
        ),
        (survey.mentions(ANTHROPIC), "anthropic", "ANTHROPIC_API_KEY", ""),
        (survey.mentions(LANGSMITH), "langsmith", "LANGSMITH_API_KEY", "# Traces hold prompts, so it has no grant.\n"),
    ] {
        if is_used {
            text += &format!("\n[parties.{preset}]\npreset = \"{preset}\"\n{rest}");
            recipients.extend(Some(preset).filter(|preset| *preset != "langsmith"));
            secrets.extend(secret.parse::<SecretName>().ok());
        }
    }
    if survey.mentions(POSTGRES) {
        text += "\n# The project seems to use PostgreSQL. Fill this in, with no password, and grant it below.\n\
                 # [parties.database]\n# url = \"postgres://user@host/db\"\n";
    }
    if let Some((tables, policy)) = servers(folder, survey) {
        text += &format!("\n{tables}");
        secrets.extend(secrets_of(&policy));
    }
    if listens {
        text += &format!("\n[agent]\nport = {PORT}\n");
        recipients.push("subject");
    }
    text += "\n# Which data may go to whom. Data that is given with no tag is task.input.\n";
    (text + &format!("[allow]\n\"task.input\" = {}\n", toml::Value::from(recipients)), secrets)
}

pub fn secrets_of(policy: &Policy) -> BTreeSet<SecretName> {
    policy.parties().values().flat_map(|party| party.secrets.keys().cloned()).collect()
}

fn servers(folder: &Path, survey: &Survey) -> Option<(String, Policy)> {
    let mut found: Option<(String, Policy)> = None;
    for file in &survey.mcp_files {
        let add = |lines: Vec<String>| {
            anyhow::ensure!(
                !lines.iter().any(|line| survey.could_expose(line)),
                "a server's command or URL seems to hold a secret; move that to a variable or a header"
            );
            let tables =
                found.as_ref().map_or(String::new(), |(earlier, _)| format!("{earlier}\n")) + &lines.join("\n");
            let policy = source::parse(tables.as_bytes(), &|_| Ok(Vec::new()));
            Ok((tables, policy.map_err(|_| anyhow::anyhow!("an earlier file has a server of the same name"))?))
        };
        match import::tables(&folder.join(file)).and_then(add) {
            Ok(all) => found = Some(all),
            Err(why) => eprintln!("cloister: the servers of {} are not in the policy: {why:#}", shown(file)),
        }
    }
    found
}
