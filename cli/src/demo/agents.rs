//! `examples/agents`: four owners, each with a home, a verifier and a host of their own.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use cloister_image::{Image, Store};
use cloister_protocol::host_api::Backend;
use rustix::process::{Pid, Signal, kill_process};
use tokio::runtime::Runtime;

use super::party::{self, Party};
use super::steps::{EXAMPLE_URLS, audit, changed_copy, cloister, quietly, show};

macro_rules! example {
    ($name:literal) => {
        include_str!(concat!("../../../examples/agents/", $name))
    };
}

const CODE: [(&str, &str); 4] = [
    ("a2a.py", example!("code/a2a.py")),
    ("directory.py", example!("code/directory.py")),
    ("hotel.py", example!("code/hotel.py")),
    ("personal.py", example!("code/personal.py")),
];
const TRAVELLER: &str = example!("traveller.json");

struct Owner {
    name: &'static str,
    folder: PathBuf,
    /// Of both its export and its run.
    options: Vec<String>,
    /// Keeps its port free until it serves.
    reserved: Option<TcpListener>,
    url: String,
}

/// It is stopped, and its log sealed, when this is dropped.
struct Server(Child, PathBuf);

pub fn run(runtime: &Runtime, folder: &Path, backend: Backend, image: &Image) -> Result<()> {
    let (ca, tls) = party::private_ca()?;
    let start = || runtime.block_on(Party::start(tls.clone()));
    let ((bookings, ads), inns_own) = ((start()?, start()?), start()?);
    let owner = |name, policy: &str, script| Owner::new(folder, backend, name, policy, &ca, script);
    let lodging = |name, own: &Party| {
        let policy = example!("hotel.toml").replace(EXAMPLE_URLS[0], &own.url).replace(EXAMPLE_URLS[1], &ads.url);
        owner(name, &policy, vec!["hotel.py".into(), own.url.clone(), ads.url.clone()])
    };
    let (mut hotel, mut inn) = (lodging("hotel", &bookings)?, lodging("inn", &inns_own)?);
    let listed = vec!["directory.py".into(), inn.url.clone(), hotel.url.clone()];
    let mut directory = owner("directory", example!("directory.toml"), listed)?;
    let mut personal = owner("personal", example!("personal.toml"), vec!["personal.py".into(), directory.url.clone()])?;
    fs::write(personal.folder.join("traveller.json"), TRAVELLER)?;
    personal.options.insert(0, "--vault=traveller.identity=traveller.json".into());
    personal.reserved = None;

    println!(
        "\n1. A traveller swaps peer files with a directory, an inn and a hotel. Each names its image, code and policy."
    );
    [&directory, &inn, &hotel].into_iter().try_for_each(|service| personal.approve(service))?;
    [&directory, &inn, &hotel].into_iter().try_for_each(|service| service.approve(&personal))?;

    println!("\n2. The three start their agents. The inn runs a changed image, which its own verifier accepts.");
    let cache = changed_copy(image, backend, &inn.folder)?;
    let store = Store::open(&cache)?;
    let changed = store.adopt_changed(store.get(image.digest())?)?;
    let mut impostor = inn.command(&["agent", "serve", "--image", &changed.digest().to_string()]);
    impostor.env("CLOISTER_CACHE", cache);
    let serve = |owner: &Owner| owner.command(&["agent", "serve"]);
    let (to_directory, to_hotel) = (serve(&directory), serve(&hotel));
    let mut servers = [directory.serve(to_directory)?, inn.serve(impostor)?, hotel.serve(to_hotel)?];
    servers.iter_mut().try_for_each(Server::await_start)?;

    println!("\n3. The traveller's agent asks the directory for lodging, and books with private data.");
    ensure!(show(personal.command(&["run"]), &[])? == Some(0), "the agent did not finish; the lines above say why");
    let logs = servers.map(|server| server.1.clone());
    let is_traveller = |body: &[u8]| body == TRAVELLER.trim().as_bytes();
    ensure!(matches!(&bookings.take()[..], [only] if is_traveller(&only.body)), "the booking was not made, once");
    ensure!(ads.take().is_empty() && inns_own.take().is_empty(), "the data went where it must not");
    ensure!(
        !logs.iter().any(|log| fs::read_to_string(log).is_ok_and(|it| it.contains("passport"))),
        "an owner saw the data"
    );
    println!("   => The hotel's bookings got the data. Its advertiser, its owner's terminal and the inn got nothing.");

    for (number, whose, owner) in [(4, "traveller", &personal), (5, "hotel", &hotel)] {
        println!("\n{number}. An auditor checks the {whose}'s ledger, offline.");
        audit(&owner.folder, &["  secrets ", "  sent      untagged"])?;
    }
    Ok(())
}

impl Owner {
    fn new(
        parent: &Path,
        backend: Backend,
        name: &'static str,
        policy: &str,
        ca: &str,
        script: Vec<String>,
    ) -> Result<Self> {
        let (folder, reserved) = (parent.join(name), TcpListener::bind("127.0.0.1:0")?);
        fs::create_dir_all(folder.join("code"))?;
        CODE.iter().try_for_each(|(name, text)| fs::write(folder.join("code").join(name), text))?;
        fs::write(folder.join("policy.toml"), policy).and_then(|()| fs::write(folder.join("ca.pem"), ca))?;
        let usual =
            ["--simulate", &format!("--backend={backend}"), "--memory=256M", "--patience=10m", "--policy=policy.toml"];
        let options = usual.into_iter().chain(["code", "--", "python3"]).map(str::to_owned).chain(script).collect();
        let url = format!("http://localhost:{}", reserved.local_addr()?.port());
        Ok(Self { name, folder, options, reserved: Some(reserved), url })
    }

    fn command(&self, words: &[&str]) -> Command {
        let mut command = cloister(&self.folder, words);
        let listen =
            self.reserved.iter().flat_map(TcpListener::local_addr).map(|address| format!("--listen={address}"));
        command.args(listen).args(&self.options);
        command
    }

    fn approve(&self, other: &Self) -> Result<()> {
        fs::write(self.folder.join("other.peer"), quietly(&mut other.command(&["peer", "export"]))?)?;
        let add = ["peer", "add", "other.peer", "--policy=policy.toml", "--simulate", "--name", other.name];
        quietly(&mut cloister(&self.folder, &add)).map(drop)
    }

    fn serve(&mut self, mut command: Command) -> Result<Server> {
        let log = self.folder.join("log");
        self.reserved = None;
        Ok(Server(command.stdout(Stdio::piped()).stderr(File::create(&log)?).spawn()?, log))
    }
}

impl Server {
    fn await_start(&mut self) -> Result<()> {
        let mut line = String::new();
        BufReader::new(self.0.stdout.take().context("it has no output")?).read_line(&mut line)?;
        ensure!(!line.is_empty(), "an agent did not start: {}", fs::read_to_string(&self.1)?.trim());
        Ok(())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = kill_process(Pid::from_child(&self.0), Signal::INT);
        let _ = self.0.wait();
    }
}
