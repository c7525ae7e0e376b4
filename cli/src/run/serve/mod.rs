//! `cloister serve`, and `cloister deploy`, which asks a running one for its next version.

pub mod logs;

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use cloister_client::app::{App, Deployment, Front};
use cloister_identity::{frame, keyfile, random};
use cloister_policies::Name;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::net::{TcpListener, UnixListener, UnixStream};

use self::logs::LogFile;
use super::{Arguments, job, placement};
use crate::interrupt::Interrupt;
use crate::places;
use crate::values::print_json;

pub const USAGE: &str = "cloister serve [OPTIONS] DIR [-- COMMAND...]";
const CONTROL: &str = "control";

#[derive(clap::Args)]
#[command(mut_arg("listen", |listen| listen.help("Where its proxy listens [default: where it did last time]")))]
pub struct ServeArguments {
    /// What `cloister deploy` and `cloister logs` know it by [default: its project's name, or else its agent's]
    #[arg(long)]
    name: Option<Name>,
    /// Sandboxes that share its conversations
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=64))]
    replicas: u8,
    /// After an update, conversations stay with the old version for this long
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = crate::values::seconds)]
    drain: u64,
    #[command(flatten)]
    run: Arguments,
}

#[derive(clap::Args, Serialize, Deserialize)]
pub struct Deploy {
    name: Name,
    /// Change to this image, for this version and later ones
    #[arg(long, value_name = "NAME")]
    image: Option<String>,
    /// Start the version before this one again, as it was
    #[arg(long, conflicts_with = "image")]
    back: bool,
}

/// With its workload and its measurement, and the image as it was named.
type Version = (Arc<Deployment>, [String; 2], Option<String>);

impl ServeArguments {
    pub fn run(mut self) -> Result<ExitCode> {
        let runtime = crate::interrupt::runtime_for_one_run()?;
        let interrupt = Interrupt::watch_patiently(&runtime)?;
        runtime.block_on(self.serve(&places::home()?, interrupt)).map(|()| ExitCode::SUCCESS)
    }

    async fn serve(&mut self, home: &Path, interrupt: Interrupt) -> Result<()> {
        let (own_name, mut current) = self.read(home)?;
        let name = self.name.clone().unwrap_or(own_name);
        let folder = folder_of(&name)?;
        fs::create_dir_all(&folder)?;
        let lock = File::create(folder.join("lock"))?;
        ensure!(lock.try_lock().is_ok(), "{name} is being served already; update it with `cloister deploy {name}`");
        let owner = self.run.verifier.owner(home, &self.run.sources).await?;
        let app = App::new(owner, LogFile::open(&folder)?, self.replicas.into(), Duration::from_secs(self.drain));
        let token = keyfile::read_or_make(&folder.join("token"), || Ok(hex::encode(random::<24>()).into_bytes()))?;
        let token = String::from_utf8_lossy(&token).trim().to_owned();
        ensure!(token.len() >= 16, "{} holds no token; remove it to get a new one", folder.join("token").display());
        let front = Front::new(app.clone(), listen(self.run.door.listen, &folder).await?, token.clone())?;
        let _ = fs::remove_file(folder.join(CONTROL));
        let control = UnixListener::bind(folder.join(CONTROL))
            .context("cannot listen for `cloister deploy`; shorten CLOISTER_HOME")?;

        let url = front.url();
        let (stop_front, front_stopped) = tokio::sync::oneshot::channel::<()>();
        let front = tokio::spawn(front.serve(async { drop(front_stopped.await) }));
        let work = async {
            app.deploy(current.0.clone()).await?;
            let [workload, measurement] = &current.1;
            print_json(
                &json!({ "name": name, "url": url, "token": token, "workload": workload, "measurement": measurement }),
            )?;
            let mut before = None;
            loop {
                let (mut asker, _) = control.accept().await?;
                let Ok(asked) = frame::read(&mut asker).await else { continue };
                let done = self.update(&app, asked, (&mut current, &mut before), home).await;
                let _ =
                    frame::write(&mut asker, &done.map(|()| &current.1).map_err(|error| crate::with_causes(&error)))
                        .await;
            }
        };
        let outcome = tokio::select! {
            outcome = work => outcome,
            () = interrupt.wait() => Ok(()),
        };
        app.close().await;
        drop(stop_front);
        front.await?;
        outcome
    }

    async fn update(
        &mut self,
        app: &App,
        asked: Deploy,
        (current, before): (&mut Version, &mut Option<Version>),
        home: &Path,
    ) -> Result<()> {
        self.run.sandbox.image = asked.image.or(current.2.clone());
        let next = if asked.back {
            before.clone().context("there is no earlier version to go back to")?
        } else {
            self.read(home)?.1
        };
        app.deploy(next.0.clone()).await?;
        *before = Some(std::mem::replace(current, next));
        Ok(())
    }

    /// The project as it now is on disk, and its agent's name.
    fn read(&mut self, home: &Path) -> Result<(Name, Version)> {
        self.run.project.take();
        let arguments = &self.run;
        let job = job::read_as(arguments, home, true, Deployment::prepare)?;
        let (host, placement) = arguments.arrange(&job, &placement::origins(&job.policy), home)?;
        let about = [job.workload().digest().to_string(), placement.expectation.measurement.to_string()];
        let name = arguments.name()?.unwrap_or_else(|| job.policy.agent().name.clone());
        Ok((name, (Deployment::new(job, placement, host)?.into(), about, arguments.sandbox.image.clone())))
    }
}

impl Deploy {
    pub fn run(self) -> Result<ExitCode> {
        let ask = async {
            let absent = || format!("{} is not being served from this home; start it with `cloister serve`", self.name);
            let mut server = UnixStream::connect(folder_of(&self.name)?.join(CONTROL)).await.with_context(absent)?;
            eprintln!("cloister: starting the next version of {}; the last one serves meanwhile", self.name);
            frame::write(&mut server, &self).await?;
            frame::read::<Result<[String; 2], String>>(&mut server)
                .await
                .with_context(absent)?
                .map_err(|why| anyhow!("{why}; nothing has changed"))
        };
        let [workload, measurement] = crate::interrupt::runtime()?.block_on(ask)?;
        print_json(&json!({ "workload": workload, "measurement": measurement })).map(|()| ExitCode::SUCCESS)
    }
}

fn folder_of(name: &Name) -> Result<PathBuf> {
    Ok(places::home()?.join("apps").join(name.as_str()))
}

async fn listen(wanted: Option<SocketAddr>, folder: &Path) -> Result<TcpListener> {
    let last = fs::read_to_string(folder.join("address")).ok().and_then(|text| text.trim().parse().ok());
    let address = wanted.or(last).unwrap_or(([127, 0, 0, 1], 0).into());
    let listener = TcpListener::bind(address)
        .await
        .with_context(|| format!("cannot listen on {address}; choose another with --listen"))?;
    fs::write(folder.join("address"), listener.local_addr()?.to_string())?;
    Ok(listener)
}
