//! Benchmarks and other development tasks.

mod bench;
mod ovmf;

use clap::Parser;

#[derive(Parser)]
#[command(name = "cargo xtask")]
enum Task {
    /// Run one benchmark beside its baseline
    Bench(bench::Arguments),
    /// Build hardened OVMF for SEV-SNP and TDX into target/ovmf
    Ovmf(ovmf::Arguments),
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Bench(arguments) => bench::run(arguments),
        Task::Ovmf(arguments) => ovmf::run(arguments),
    }
}
