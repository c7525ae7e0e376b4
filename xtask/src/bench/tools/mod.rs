//! What the MCP gateway adds to a call, on the `process` backend, and how many tokens Code Mode saves.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use super::workshop::{Server, Workshop, printed_seconds, succeed};
use super::{Row, interleave};

const ROUNDS: usize = 7;
const CALLS: &str = "300";
const SERVER: &str = include_str!("../../../../tests/clients/mcp_server.py");
const CLIENT: &str = include_str!("client.py");

pub fn rows(cloister: PathBuf) -> Result<Vec<Row>> {
    eprintln!("Counting tokens");
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/bench/tools/definitions.py");
    let counts: Value = serde_json::from_str(&succeed(Command::new("python3").arg(script))?)?;
    let tokens = |name, baseline_name| {
        let count = |side: &str| counts[name][side].as_f64().context("definitions.py gave no count");
        anyhow::Ok(Row { name, ours: count("code_mode")?, baseline: count("baseline")?, baseline_name, unit: "tokens" })
    };
    Ok(vec![call(cloister)?, tokens("definitions", "every definition")?, tokens("results", "every result")?])
}

fn call(cloister: PathBuf) -> Result<Row> {
    eprintln!("Measuring call");
    let (shop, packages) = (Workshop::new(cloister)?, Workshop::fetched("mcp")?);
    let (_server, port) = Server::start(&mut shop.networked_python(&packages, SERVER))?;
    let url = format!("http://127.0.0.1:{port}/mcp");
    let server = format!("[servers.stock]\nurl = '{url}'\nhost_may_read = true\ntools.add.pin = 'any'");
    fs::write(shop.path("policy.toml"), format!("allow.record = ['stock', 'caller']\n{server}"))?;
    fs::write(shop.path("record"), "a customer's record")?;
    let ours = || {
        let mut run = shop.cloister("home");
        run.args(["run", "--simulate", "--backend=process", "--policy=policy.toml", "--input=record=record"]);
        printed_seconds(run.arg(&packages).args(["--", "python3", "-c", CLIENT, CALLS, "http://cloister/mcp/stock"]))
    };
    let directly = || printed_seconds(shop.networked_python(&packages, CLIENT).args([CALLS, &url]));
    let (ours, baseline) = interleave(ROUNDS, ours, directly)?;
    let baseline_name = "the same client and server talking directly";
    Ok(Row { name: "call", ours: ours * 1e3, baseline: baseline * 1e3, baseline_name, unit: "ms" })
}
