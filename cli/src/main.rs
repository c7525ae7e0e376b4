//! The `cloister` command: argument parsing and printing.

mod evidence;
mod firmware;
mod launch;
mod places;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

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
    #[command(flatten)]
    Evidence(evidence::Command),
    #[command(flatten)]
    Launch(launch::Command),
    #[command(flatten)]
    Firmware(firmware::Command),
}

fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Evidence(command) => command.run(),
        Command::Launch(command) => command.run(),
        Command::Firmware(command) => command.run(),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("cloister: {error:#}");
        ExitCode::from(UNUSABLE)
    })
}
