//! `cloister sandbox exec` and `shell`.

use std::io::{self, IsTerminal, Read, Write};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use cloister_client::Error;
use cloister_client::sandboxes::{Answer, Command, Fault, Order, Orders, Proxied, Window};
use cloister_policies::{Name, Tag};
use cloister_protocol::owner::Sink;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use crate::run::variables;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    shell: Shell,
    /// Pass standard input on, which gives the sandbox its tag. Unless it is a terminal, all of it is read first
    #[arg(long, short)]
    input: bool,
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    words: Vec<String>,
}

#[derive(clap::Args)]
pub struct Shell {
    id: Name,
    /// Of what it is sent on standard input
    #[arg(long, default_value_t = Tag::task_input())]
    tag: Tag,
    /// Set a variable for it, or pass on yours. It carries no tag
    #[arg(long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// Where it starts [default: /work]
    #[arg(long, value_name = "PATH")]
    folder: Option<String>,
}

/// Gives this terminal its settings back when it is dropped.
struct Raw(Termios);

impl Arguments {
    pub async fn run(self, proxy: &Proxied) -> Result<ExitCode> {
        let (mut command, mut given) = (Command::new(self.words), Vec::new());
        command.takes_input = self.input && io::stdin().is_terminal();
        if self.input && !command.takes_input {
            command.input_size = io::stdin().read_to_end(&mut given)? as u64;
        }
        self.shell.converse(command, &given, proxy).await
    }
}

impl Shell {
    pub async fn run(self, proxy: &Proxied) -> Result<ExitCode> {
        ensure!(
            io::stdin().is_terminal(),
            "a shell needs a terminal; for a script, use `cloister sandbox exec --input ID bash`"
        );
        let mut command = Command::new(["bash", "-l"]);
        (command.takes_input, command.terminal) = (true, Some(window()));
        command.environment.insert("TERM".into(), "xterm-256color".into());
        // If its answers are withheld, a raw terminal would wait for good, and take no Ctrl-C.
        proxy.orders(&self.id).ask(Order::Processes).await?;
        let _raw = Raw::enter()?;
        self.converse(command, &[], proxy).await
    }

    async fn converse(self, mut command: Command, given: &[u8], proxy: &Proxied) -> Result<ExitCode> {
        command.environment.extend(variables(&self.env, &[])?.0);
        command.folder = self.folder;
        let (orders, takes_input, has_terminal) =
            (proxy.orders(&self.id), command.takes_input, command.terminal.is_some());
        let (pid, mut answers) =
            orders.start(command, Some(self.tag.clone()).filter(|_| !given.is_empty()), given).await?;
        tokio::spawn(pass_signals(orders.clone(), pid, has_terminal));
        if takes_input {
            tokio::spawn(pass_input(orders, pid, self.tag));
        }
        while let Some((answer, bytes)) = answers.next().await? {
            match answer {
                Answer::Output { sink: Sink::Stderr, .. } => io::stderr().write_all(&bytes)?,
                Answer::Output { .. } => io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush())?,
                Answer::Exited { status } => return Ok(status.into()),
                _ => {}
            }
        }
        anyhow::bail!("the sandbox did not say how the command ended")
    }
}

/// A command that takes no more has ended or shut its input, and either shows in its output.
async fn pass_input(orders: Orders, pid: u32, tag: Tag) -> Result<()> {
    let (sender, mut pieces) = mpsc::channel(1);
    std::thread::spawn(move || {
        let mut buffer = vec![0; 1 << 20];
        while let Ok(size @ 1..) = io::stdin().read(&mut buffer)
            && sender.blocking_send(buffer[..size].to_vec()).is_ok()
        {}
    });
    while let Some(piece) = pieces.recv().await {
        match orders.input(pid, &piece, Some(tag.clone()), false).await {
            // It arrived all the same.
            Err(Error::Order(refusal)) if refusal.fault == Fault::Withheld => {}
            Err(Error::Order(refusal)) if refusal.fault == Fault::Denied => {
                eprintln!("cloister: its input was refused: {refusal}");
                break;
            }
            sent => sent?,
        }
    }
    Ok(orders.input(pid, &[], None, true).await?)
}

async fn pass_signals(orders: Orders, pid: u32, has_terminal: bool) -> Result<()> {
    let [interrupt, terminate, resize] =
        [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::window_change()];
    let (mut interrupts, mut terminations, mut resizes) = (signal(interrupt)?, signal(terminate)?, signal(resize)?);
    loop {
        let order = tokio::select! {
            _ = interrupts.recv() => Order::Signal { pid, signal: interrupt.as_raw_value() },
            _ = terminations.recv() => Order::Signal { pid, signal: terminate.as_raw_value() },
            _ = resizes.recv(), if has_terminal => Order::Resize { pid, window: window() },
        };
        let is_signal = matches!(order, Order::Signal { .. });
        if orders.ask(order).await.is_err() && is_signal {
            std::process::exit(crate::interrupt::INTERRUPTED.into());
        }
    }
}

fn window() -> Window {
    let size = tcgetwinsize(io::stdin()).ok().filter(|size| size.ws_col > 0);
    size.map_or(Window { rows: 24, columns: 80 }, |size| Window { rows: size.ws_row, columns: size.ws_col })
}

impl Raw {
    fn enter() -> io::Result<Self> {
        let before = tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        Ok(tcsetattr(io::stdin(), OptionalActions::Now, &raw).map(|()| Self(before))?)
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        let _ = tcsetattr(io::stdin(), OptionalActions::Drain, &self.0);
    }
}
