//! What information flow costs, on the `process` backend.
//!
//! Each turn is a new client, which warms up and then times itself. On both sides it is `client.py` under the image's
//! Python, and it calls the same party.

mod history;
mod nginx;
mod party;

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

use self::nginx::Nginx;
use self::party::{KEY, Party};
use super::workshop::{Workshop, printed_seconds};
use super::{Row, interleave};

const ROUNDS: usize = 9;
const REQUESTS: usize = 2000;
const UPLOAD_BYTES: usize = 100_000_000;
const SPAWNS: u32 = 200;
const SPAWN_ROUNDS: usize = 5;
const NGINX: &str = "nginx ending and re-opening TLS";
const FREELY: &str = "allow.'customer.record' = ['party', 'caller']";

#[derive(clap::Args)]
#[command(next_help_heading = "For flow")]
pub struct Options {
    /// Measure only this row
    #[arg(long, value_name = "ROW", value_parser = ["request", "request-stateless", "stream", "compartment", "history"])]
    only: Vec<String>,
    /// The disclosures in the long ledger
    #[arg(long, value_name = "N", default_value_t = 1_000_000)]
    disclosures: u64,
}

struct Bench {
    party: Party,
    shop: Workshop,
}

pub fn rows(cloister: PathBuf, options: &Options) -> Result<Vec<Row>> {
    let bench = Bench::new(cloister)?;
    let nginx = Nginx::start(bench.shop.folder.path(), bench.party.port)?;
    let against_nginx = |memory: &str, task: &str, size: usize| {
        let policy = bench.policy(FREELY, memory);
        interleave(ROUNDS, || bench.ours("home", &policy, task, size), || bench.through(&nginx, task, size))
    };
    let mut rows = Vec::new();
    let mut add = |name, baseline_name, (unit, scale): (_, f64), measure: &dyn Fn() -> Result<(f64, f64)>| {
        if options.only.is_empty() || options.only.iter().any(|only| only == name) {
            eprintln!("Measuring {name}");
            let (ours, baseline) = measure()?;
            rows.push(Row { name, ours: ours * scale, baseline: baseline * scale, baseline_name, unit });
        }
        anyhow::Ok(())
    };
    let (us, ms) = (("us", 1e6), ("ms", 1e3));
    add("request", NGINX, us, &|| against_nginx("", "request", REQUESTS))?;
    add("request-stateless", NGINX, us, &|| against_nginx("memory = 'none'", "request", REQUESTS))?;
    add("stream", NGINX, ms, &|| against_nginx("", "stream", UPLOAD_BYTES))?;
    add("compartment", "bubblewrap starting Python", ms, &|| bench.compartments())?;
    add("history", "the same with a thousand disclosures", us, &|| history::compare(&bench, options.disclosures))?;
    Ok(rows)
}

impl Bench {
    fn new(cloister: PathBuf) -> Result<Self> {
        let shop = Workshop::new(cloister)?;
        fs::create_dir(shop.path("code"))?;
        for (name, text) in [
            ("code/client.py", include_str!("client.py")),
            ("code/first.py", include_str!("first.py")),
            ("record", "a customer's record"),
            ("hosts", "127.0.0.1 localhost\n"),
        ] {
            fs::write(shop.path(name), text)?;
        }
        Ok(Self { party: Party::start(shop.folder.path())?, shop })
    }

    fn path(&self, name: &str) -> PathBuf {
        self.shop.path(name)
    }

    fn policy(&self, top: &str, of_party: &str) -> String {
        let url = format!("https://localhost:{}", self.party.port);
        format!("{top}\n[parties.party]\nurl = '{url}'\nca = 'ca.pem'\nsecrets.KEY = 'Authorization'\n{of_party}")
    }

    /// The client in a sandbox. It starts with a private record, so all that it sends is labelled.
    fn ours(&self, home: &str, policy: &str, task: &str, size: usize) -> Result<Duration> {
        fs::write(self.path("policy.toml"), policy)?;
        let mut run = self.shop.cloister(home);
        run.args(["run", "--simulate", "--backend=process", "--policy=policy.toml", "--secret=KEY"]);
        run.args(["--input=customer.record=record", "code", "--"]).args(client(task, size, self.party.port));
        printed_seconds(run.env("KEY", KEY))
    }

    fn through(&self, nginx: &Nginx, task: &str, size: usize) -> Result<Duration> {
        let mut run = self.bubblewrap();
        for (name, place) in [("hosts", "/etc/hosts"), ("ca.pem", "/tmp/ca.pem")] {
            run.arg("--ro-bind").arg(self.path(name)).arg(place);
        }
        run.args(["--share-net", "--setenv", "SSL_CERT_FILE", "/tmp/ca.pem", "--setenv", "KEY", "a stand-in"]);
        printed_seconds(run.args(client(task, size, nginx.port)))
    }

    /// On each side, the mean over spawns that follow one another without a pause.
    fn compartments(&self) -> Result<(f64, f64)> {
        let policy = self.policy(&format!("{FREELY}\nchildren.most = 1000"), "");
        let one = |_| {
            let mut run = self.bubblewrap();
            run.args(["python3", "first.py"]);
            let start = SystemTime::UNIX_EPOCH.elapsed()?;
            printed_seconds(&mut run)?.checked_sub(start).context("the clock went back")
        };
        interleave(
            SPAWN_ROUNDS,
            || self.ours("home", &policy, "compartment", SPAWNS as usize),
            || Ok((0..SPAWNS).map(one).sum::<Result<Duration>>()? / SPAWNS),
        )
    }

    fn bubblewrap(&self) -> Command {
        self.shop.bubblewrap(&self.path("code"))
    }
}

fn client(task: &str, size: usize, port: u16) -> [String; 5] {
    ["python3".into(), "client.py".into(), task.into(), size.to_string(), port.to_string()]
}
