use std::process::ExitCode;

use cloister_host::doctor::{self, Ability};

#[derive(clap::Args)]
pub struct Arguments {
    /// Show every check, not only the first that fails for each ability
    #[arg(long)]
    all: bool,
    #[arg(long)]
    json: bool,
}

/// Fails only if not even a simulated sandbox would run.
pub fn run(arguments: &Arguments) -> ExitCode {
    let abilities = doctor::examine();
    if arguments.json {
        println!("{}", serde_json::json!({ "abilities": abilities }));
    } else {
        println!("This machine can:");
        abilities.iter().for_each(|ability| print(ability, arguments.all));
    }
    ExitCode::from(u8::from(abilities.iter().any(|ability| ability.essential && !ability.available)))
}

fn print(ability: &Ability, all: bool) {
    let answer = |yes| if yes { "yes" } else { "no" };
    println!("  {:<3}  {}", answer(ability.available), ability.name);
    // Past a missing CPU feature, the other failures are noise; past a missing package, they are not.
    let shown = if all || ability.essential { usize::MAX } else { 1 };
    for check in ability.checks.iter().filter(|check| all || !check.passed).take(shown) {
        let detail = if check.detail.is_empty() { "ok" } else { &check.detail };
        println!("         {}: {detail}", check.name);
    }
}
