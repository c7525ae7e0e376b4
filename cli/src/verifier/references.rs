//! `cloister reference`.

use anyhow::{Result, ensure};
use cloister_attestation::{Measurement, Tee, Timestamp};
use cloister_image::{LaunchPlan, Shape};
use cloister_protocol::host_api::Backend;
use cloister_verifier::api::{AddReference, Call, ExpireReference, ListReferences, Reference, RevokeReference};

use super::Desk;
use crate::launch;
use crate::values::{expiry, when};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Trust an image, or renew it. Once you have added one, only listed images run
    Add {
        #[command(flatten)]
        images: Images,
        #[arg(long, value_name = "TEXT")]
        note: Option<String>,
        /// Such as 90d or 2027-01-31
        #[arg(long, value_name = "WHEN", value_parser = when)]
        expires: Option<Timestamp>,
    },
    /// Show each measurement and how it stands
    List,
    /// Start no new run of an image. Runs under way go on
    Expire {
        #[command(flatten)]
        images: Images,
        /// Such as 7d or 2027-01-31 [default: now]
        #[arg(long, value_name = "WHEN", value_parser = when)]
        at: Option<Timestamp>,
    },
    /// End an image for good, listed or not. Its runs get no further secret or lease
    Revoke(Images),
}

/// Measurements, by hand or from a built image.
#[derive(clap::Args)]
pub struct Images {
    /// As `cloister measure` prints it
    #[arg(long)]
    measurement: Vec<Measurement>,
    /// An image's name or digest, such as `default`
    #[arg(long, value_name = "NAME")]
    image: Option<String>,
    /// With --image: the TEEs to measure it for
    #[arg(long, value_delimiter = ',', default_value = "snp,tdx", requires = "image")]
    tee: Vec<Tee>,
    /// With --image: the numbers of vCPUs, each of which has its own measurement
    #[arg(long, value_name = "N", value_delimiter = ',', default_value = "1", requires = "image")]
    vcpus: Vec<u32>,
    /// With --image: qemu, which stands for every microVM, or process
    #[arg(long, value_name = "B", default_value = "qemu", requires = "image")]
    backend: Backend,
}

impl Command {
    pub(super) async fn run(self, desk: &Desk) -> Result<()> {
        match self {
            Self::Add { images, note, expires } => {
                let note = note.or_else(|| images.image.clone()).unwrap_or_default();
                images.change(desk, |measurement| AddReference { measurement, note: note.clone(), expires }).await
            }
            Self::List => desk.list(&ListReferences {}, line).await,
            Self::Expire { images, at } => images.change(desk, |measurement| ExpireReference { measurement, at }).await,
            Self::Revoke(images) => images.change(desk, |measurement| RevokeReference { measurement }).await,
        }
    }
}

impl Images {
    pub(super) fn measurements(&self) -> Result<Vec<Measurement>> {
        let mut all = self.measurement.clone();
        if let Some(name) = &self.image {
            let image = launch::find_image(name)?;
            image.verify()?;
            for (&tee, &vcpus) in self.tee.iter().flat_map(|tee| self.vcpus.iter().map(move |vcpus| (tee, vcpus))) {
                let shape = Shape { vcpus, ..Shape::default() };
                shape.check()?;
                all.push(match self.backend {
                    Backend::Process => image.process_measurement(tee)?,
                    _ => LaunchPlan::new(image.clone(), shape, tee).measurement()?,
                });
            }
        }
        all.sort();
        all.dedup();
        Ok(all)
    }

    async fn change<C: Call<Answer = Reference>>(&self, desk: &Desk, call: impl Fn(Measurement) -> C) -> Result<()> {
        let (measurements, mut changed) = (self.measurements()?, Vec::new());
        ensure!(!measurements.is_empty(), "say which, with --image NAME or --measurement MEASUREMENT");
        let all = async {
            for measurement in measurements {
                changed.push(desk.client.call(&call(measurement)).await?);
            }
            Ok(())
        }
        .await;
        // What was done before a refusal is still shown.
        desk.print(&changed, changed.iter().map(line)).and(all)
    }
}

fn line(reference: &Reference) -> String {
    let standing = reference.revoked.map_or_else(|| expiry(reference.expires), |time| format!("revoked {time}"));
    format!("{}  {standing}  {}", reference.measurement, reference.note)
}
