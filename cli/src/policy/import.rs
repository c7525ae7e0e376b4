//! `cloister policy import`: an MCP client's `mcpServers` file, as `[servers]` tables. No secret's value is printed.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use cloister_policies::source;
use serde_json::Value;

use crate::files::{read, shown};

/// They download a server, which no sandbox can.
const FETCHERS: [&str; 6] = ["npx", "uvx", "bunx", "pipx", "docker", "podman"];

pub fn tables(path: &Path) -> Result<Vec<String>> {
    convert(&read(path, source::MAX_SIZE)?).with_context(|| shown(path).to_string())
}

fn convert(bytes: &[u8]) -> Result<Vec<String>> {
    ensure!(bytes.len() <= source::MAX_SIZE, "it is over the limit of {} bytes", source::MAX_SIZE);
    let text = source::decode(bytes).map_err(|line| anyhow!("line {line} is not UTF-8 text; save it as UTF-8"))?;
    let file: Value = serde_json::from_str(&text).map_err(|error| {
        anyhow!("it is not JSON: {error}; take out any comments, curly quotes, ``` lines and commas after a last item")
    })?;
    let servers = ["mcpServers", "servers"].iter().find_map(|key| file[key].as_object()).filter(|it| !it.is_empty());
    let (mut lines, mut taken) = (Vec::new(), BTreeSet::new());
    for (given, server) in servers.context("it lists no servers under \"mcpServers\"")? {
        let name = word(given, '-').to_lowercase();
        ensure!(taken.insert(name.clone()), "two servers would both be called {name}; rename one");
        let own = table(&name, server).with_context(|| format!("the server {given:?}"))?;
        let off = if server["disabled"] == true { "# " } else { "" };
        lines.extend(
            own.iter().map(|line| off.to_owned() + &line.replace('\n', &format!("\n{off}"))).chain([String::new()]),
        );
    }
    // Its line numbers would be those of text that the user has not seen.
    source::parse(lines.join("\n").as_bytes(), &|_| Ok(Vec::new())).map_err(|error| {
        anyhow!("no policy can hold one of its servers: {}", error.to_string().split_once(": ").map_or("", |it| it.1))
    })?;
    Ok(lines)
}

fn table(name: &str, server: &Value) -> Result<Vec<String>> {
    let keys = |of: &str| server[of].as_object().into_iter().flat_map(|object| object.keys()).collect::<Vec<_>>();
    let mut lines = vec![format!("[servers.{name}]")];
    if let Some(url) = ["url", "serverUrl", "httpUrl"].iter().find_map(|key| server[key].as_str()) {
        ensure!(server["type"] != "sse", "it uses the old HTTP+SSE transport; give its streamable HTTP URL");
        ensure!(!url.contains(['?', '@']), "its URL has a query or a user, which could be a secret; use a header");
        lines.push(format!("url = {}", toml::Value::from(url)));
        if url.starts_with("http://") {
            lines.push("host_may_read = true    # and change what passes; use https:// if you can".to_owned());
        }
        let secret = |header: &&String| {
            format!("{} = {}", word(&format!("{name} {header}"), '_').to_uppercase(), toml::Value::from(&***header))
        };
        let secrets: Vec<_> = keys("headers").iter().map(secret).collect();
        if !secrets.is_empty() {
            lines.push(format!(
                "secrets = {{ {} }}    # give each with --secret, less any \"Bearer \"",
                secrets.join(", ")
            ));
        }
    } else if let Some(program) = server["command"].as_str() {
        let arguments: Option<Vec<String>> =
            serde_json::from_value(server["args"].clone()).context("its args must be a list of strings")?;
        let words: Vec<_> = [program.to_owned()].into_iter().chain(arguments.unwrap_or_default()).collect();
        if FETCHERS.contains(&program) {
            lines.push(format!("# {program} cannot download here. Put the server in the code folder, and name it."));
        }
        lines.push(format!("command = {}", toml::Value::from(words)));
        lines.extend(keys("env").iter().map(|key| format!("# It expects {key:?}: give that with --env or --secret.")));
    } else {
        bail!("it has neither a url nor a command");
    }
    lines.push(
        "# All its tools, as they are at any time. Replace this with what `python3 -m cloister_tools pins` prints."
            .into(),
    );
    lines.push("tools.\"*\".pin = \"any\"".to_owned());
    Ok(lines)
}

fn word(text: &str, joint: char) -> String {
    let parts: Vec<_> = text.split(|it: char| !it.is_ascii_alphanumeric()).filter(|part| !part.is_empty()).collect();
    parts.join(&joint.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clients_file_becomes_a_policy_without_its_secrets() {
        let file = r#"{"mcpServers": {
            "My CRM": {"url": "https://crm.test/mcp", "headers": {"X-Api-Key": "hunter2"}},
            "files": {"command": "node", "args": ["a \"b\"\n[allow]"], "env": {"TOKEN\n[allow]": "hunter2"}},
            "old": {"command": "x", "args": ["a\nb"], "disabled": true}}}"#;
        let text = convert(format!("\u{feff}{file}").as_bytes()).unwrap().join("\n");
        let policy = source::parse(text.as_bytes(), &|_| unreachable!()).unwrap();
        assert_eq!(policy.servers().keys().map(ToString::to_string).collect::<Vec<_>>(), ["files", "my-crm"]);
        assert_eq!(policy.servers()[&"files".parse().unwrap()].command, ["node", "a \"b\"\n[allow]"]);
        assert!(policy.uses_secret(&"MY_CRM_X_API_KEY".parse().unwrap()) && !text.contains("hunter2"));
    }

    #[test]
    fn what_cannot_be_imported_is_named() {
        for (servers, why) in [
            ("{}", "lists no servers"),
            (r#"{"a": {}}"#, "neither a url nor a command"),
            (r#"{"a": {"url": "https://a.test/?key=hunter2"}}"#, "could be a secret"),
            (r#"{"a b": {"command": "x"}, "A-B": {"command": "x"}}"#, "rename one"),
            (r#"{"caller": {"command": "x"}}"#, "built in"),
            (r#"{"a": {"command": "x"},}"#, "commas after a last item"),
        ] {
            let error = format!("{:#}", convert(format!(r#"{{"mcpServers": {servers}}}"#).as_bytes()).unwrap_err());
            assert!(error.contains(why) && !error.contains("hunter2"), "{error}");
        }
    }
}
