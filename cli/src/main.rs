//! The `cloister` command: argument parsing and printing.

mod agent;
mod approvals;
mod audit;
mod credential;
mod demo;
mod did;
mod evidence;
mod files;
mod firmware;
mod grant;
mod host;
mod init;
mod interrupt;
mod launch;
mod manifest;
mod manual;
mod owner;
mod peer;
mod places;
mod policy;
mod proxy;
mod run;
mod sandbox;
mod values;
mod vault;
mod verifier;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// Unreadable input or wrong usage.
const UNUSABLE: u8 = 2;

/// Runs AI agents in attested microVMs, and lets private data out only to the parties you name.
#[derive(Parser)]
#[command(name = "cloister", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// See the whole of it work, on simulated hardware, with no account or model
    Demo(demo::Arguments),
    /// Look at a project, and write a starting policy.toml and cloister.toml for it
    Init(init::Arguments),
    /// Run a script in an attested sandbox, with private data and a policy for it
    #[command(override_usage = run::USAGE)]
    Run(Box<run::Arguments>),
    /// Serve an HTTP application under a stable address, with a fresh compartment for each conversation
    #[command(override_usage = run::serve::USAGE)]
    Serve(Box<run::serve::ServeArguments>),
    /// Move a served application to its code as it now is, to another image, or back. No request fails
    Deploy(run::serve::Deploy),
    /// Show what a served application printed, as far as the party `operator` may have it
    Logs(run::serve::logs::Arguments),
    /// Sign this code, policy and image as one version of a series. It runs nothing
    Release(Box<run::release::ReleaseArguments>),
    /// Start a verifier, a host and the proxy through which `cloister sandbox` and E2B's SDKs get sandboxes
    Dev(Box<run::dev::Arguments>),
    /// Make sandboxes that stay, run commands in them, and pause and fork them
    #[command(subcommand)]
    Sandbox(Box<sandbox::Command>),
    /// Offer a policy's tools to an MCP client on this machine, as search and execute in a sandbox
    #[command(override_usage = run::mcp::USAGE)]
    Mcp(Box<run::mcp::McpArguments>),
    /// Serve an agent to its peers, or cut one off
    #[command(subcommand)]
    Agent(agent::Command),
    /// Describe your agent to another owner, and approve theirs
    #[command(subcommand)]
    Peer(peer::Command),
    /// Let stock clients on this machine call an attested agent, with your tags and grants. Prints one line of JSON
    Proxy(Box<proxy::Arguments>),
    /// Launch a blank sandbox on this hardware, and compare what it reports with the prediction
    Selftest(Box<run::selftest::Arguments>),
    /// Check a policy, explain a run's refusals, or get an [allow] table from a dry run
    #[command(subcommand)]
    Policy(policy::Command),
    /// Get manifests for an agent and its tool servers from a dry run
    #[command(subcommand)]
    Manifest(manifest::Command),
    /// Keep private data in the verifier, with its tags
    Vault(verifier::Administer<vault::Command>),
    /// Allow, ask about or deny a flow in all your runs
    Grant(verifier::Administer<grant::Command>),
    /// See the requests that wait for you, and answer them
    Approvals(verifier::Administer<approvals::Command>),
    /// Export the ledger, and check an export offline
    #[command(subcommand)]
    Audit(audit::Command),
    /// Show, make, publish and resolve DIDs
    #[command(subcommand)]
    Did(did::Command),
    /// Issue, delegate, present, verify and revoke credentials
    #[command(subcommand)]
    Credential(Box<credential::Command>),
    /// Run sandboxes for owners
    #[command(subcommand)]
    Host(host::Command),
    /// Print the script that completes these commands in a shell
    Completions { shell: clap_complete::Shell },
    /// Write a manual page for each command into a folder
    ManPages { folder: std::path::PathBuf },
    #[command(flatten)]
    Verifier(Box<verifier::Command>),
    #[command(flatten)]
    Evidence(evidence::Command),
    #[command(flatten)]
    Launch(launch::Command),
    #[command(flatten)]
    Firmware(firmware::Command),
}

fn main() -> ExitCode {
    leave_quietly_if_unread();
    // A script's own statuses pass through `run`, so its failures need one that scripts do not use.
    let words: Vec<_> = std::env::args_os().skip(1).take(2).collect();
    let runs = words.first().is_some_and(|word| word == "run")
        || words == ["agent", "serve"]
        || words == ["sandbox", "exec"]
        || words == ["sandbox", "shell"];
    let failure = if runs { run::FAILED } else { UNUSABLE };
    let command = match Arguments::try_parse() {
        Ok(arguments) => arguments.command,
        Err(usage) => {
            let _ = usage.print();
            return ExitCode::from(if usage.use_stderr() { failure } else { 0 });
        }
    };
    let outcome = match command {
        Command::Demo(arguments) => demo::run(&arguments),
        Command::Init(arguments) => init::run(&arguments),
        Command::Run(arguments) => run::run(&arguments, false),
        Command::Serve(arguments) => arguments.run(),
        Command::Deploy(arguments) => arguments.run(),
        Command::Logs(arguments) => arguments.run(),
        Command::Release(arguments) => run::release::run(*arguments),
        Command::Dev(arguments) => arguments.run(),
        Command::Sandbox(command) => command.run(),
        Command::Mcp(arguments) => run::mcp::run(*arguments),
        Command::Manifest(command) => command.run(),
        Command::Agent(command) => command.run(),
        Command::Peer(command) => command.run(),
        Command::Proxy(arguments) => arguments.run(),
        Command::Selftest(arguments) => run::selftest::run(&arguments),
        Command::Policy(command) => command.run(),
        Command::Vault(command) => command.perform(vault::Command::run),
        Command::Grant(command) => command.perform(grant::Command::run),
        Command::Approvals(command) => command.perform(approvals::Command::run),
        Command::Audit(command) => command.run(),
        Command::Did(command) => command.run(),
        Command::Credential(command) => command.run(),
        Command::Host(command) => command.run(),
        Command::Completions { shell } => manual::completions(Arguments::command(), shell),
        Command::ManPages { folder } => manual::pages(Arguments::command(), &folder),
        Command::Verifier(command) => command.run(),
        Command::Evidence(command) => command.run(),
        Command::Launch(command) => command.run(),
        Command::Firmware(command) => command.run(),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("cloister: {}", with_causes(&error));
        ExitCode::from(failure)
    })
}

/// `println!` panics when its reader has gone, as `head` does. SIGPIPE would do, but would also end servers.
fn leave_quietly_if_unread() {
    let usual = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| match panic.payload_as_str() {
        Some(why) if why.starts_with("failed printing to stdout: Broken pipe") => std::process::exit(141),
        _ => usual(panic),
    }));
}

/// Some errors word their cause into their own message, and it must not be said twice.
fn with_causes(error: &anyhow::Error) -> String {
    let causes = error.chain().skip(1).map(ToString::to_string);
    causes.fold(error.to_string(), |said, cause| if said.contains(&cause) { said } else { format!("{said}: {cause}") })
}
