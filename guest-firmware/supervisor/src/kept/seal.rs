//! The sealing side.

use std::io;
use std::path::PathBuf;

use cloister_identity::frame;
use cloister_policies::{Label, Name, Tag};
use cloister_protocol::Failure;
use cloister_protocol::kept::{Keep, Keeping, Kept, Key, MAX_COPIES, Part, Then, Version};
use cloister_protocol::mux::Stream;
use cloister_protocol::record::Event;
use cloister_protocol::verifier::{Declined, Detail, Granted, Request};

use super::cipher::Sealer;
use super::tree::Tree;
use super::{KeptHandle, Remains, Setting, files, volume_folder};
use crate::compartment::Scratch;
use crate::flow::{Flow, failure};
use crate::gateway::Services;
use crate::step::Step;

/// All that a sandbox can leave to another.
pub struct Estate<'a> {
    pub flow: &'a Flow,
    pub services: &'a Services,
    pub scratch: &'a Scratch,
    pub setting: &'a mut Setting,
}

struct Stored {
    setting: Setting,
    versions: Vec<(Kept, Version)>,
    key: Option<Key>,
}

impl Estate<'_> {
    /// Returns once the owner has all of it on disk, and the verifier has its keys. Gives the state's. The error is
    /// what to tell the owner.
    pub async fn seal(&mut self, Keep { states, then }: &Keep, owner: &mut Stream) -> Result<Option<Key>, Keeping> {
        let stored = self.store(states, owner).await;
        let Stored { setting, versions, key } = stored.map_err(|error| Keeping::Done(Err(Failure::new(error))))?;
        let journal = &self.flow.terms.journal;
        let event = Event::Kept { states: states.len() as u32, volumes: setting.volumes.len() as u32 };
        journal.close_leases();
        match journal.log(0, event, Detail::Kept { versions, ends: *then != Then::GoOn }).await {
            Ok(()) => *self.setting = setting,
            Err(Declined::Unkept(why)) => return Err(Keeping::Done(Err(why))),
            Err(other) => return Err(Keeping::InDoubt(failure(other))),
        }
        Ok(key)
    }

    async fn store(&self, states: &[Name], owner: &mut Stream) -> io::Result<Stored> {
        if states.len() > MAX_COPIES {
            return Err(io::Error::other(format!("at most {MAX_COPIES} copies are made at once")));
        }
        self.own_label()?;
        let (mut setting, mut versions, mut taken) = (self.setting.clone(), Vec::new(), 0);
        for (name, version) in &mut setting.volumes {
            let tree = files(self.scratch)?.below(&volume_folder(name)).step("find a volume's folder")?;
            let (key, size) = self.seal_version(&tree, &[], None, owner).await?;
            taken += size;
            versions.push((Kept::Volume(name.clone()), *version.insert(key.version)));
        }
        let mut key = None;
        if !states.is_empty() {
            let apart: Vec<_> = setting.volumes.keys().map(volume_folder).chain(["root".into()]).collect();
            let tree = files(self.scratch)?;
            let (sealed, size) = self.seal_version(&tree, &apart, Some(&setting), owner).await?;
            let key = key.insert(sealed);
            if taken + size > tree.capacity()? {
                return Err(io::Error::other(
                    "its files would not fit its disk again, since hard links into a volume become copies; remove some",
                ));
            }
            versions.extend(states.iter().map(|name| (Kept::State(name.clone()), key.version)));
        }
        frame::write(owner, &Keeping::Confirm).await?;
        frame::read::<()>(owner).await?;
        Ok(Stored { setting, versions, key })
    }

    /// Gives its key, and the room that its files take. The label is taken last, so it covers whatever was written meanwhile.
    async fn seal_version(
        &self,
        tree: &Tree,
        except: &[PathBuf],
        of_state: Option<&Setting>,
        owner: &mut Stream,
    ) -> io::Result<(Key, u64)> {
        let Granted::Key(key) = self.flow.terms.journal.call(Request::NewKey).await.map_err(io::Error::other)? else {
            return Err(io::Error::other("the verifier gave no key"));
        };
        let mut part = Sealer::start(&key, Part::Files, owner).await?;
        let size = tree.pack(except, &mut part).await.step("read the sandbox's files")?;
        part.finish().await?;

        let vault: Vec<_> = self.services.vault.files.iter().filter(|_| of_state.is_some()).collect();
        let handles = of_state.map(|_| self.services.handles.lasting()).unwrap_or_default();
        let (handles, bodies): (_, Vec<_>) = handles
            .into_iter()
            .map(|(token, label, kind, content)| {
                let media_type = content.media_type.to_str().unwrap_or_default().to_owned();
                (KeptHandle { token, label, kind, status: content.status.as_u16(), media_type }, content.body)
            })
            .unzip();
        let remains = Remains {
            sandbox: self.flow.terms.sandbox,
            label: self.own_label()?,
            setting: of_state.cloned().unwrap_or_default(),
            vault: vault.iter().map(|(name, (tag, _))| (String::clone(name), tag.clone())).collect(),
            handles,
        };
        let mut part = Sealer::start(&key, Part::Remains, owner).await?;
        part.json(&remains).await?;
        for bytes in vault.iter().map(|(_, (_, bytes))| bytes).chain(&bodies) {
            part.bytes(bytes).await?;
        }
        part.finish().await.map(|()| (key, size))
    }

    /// This owner's verifier has the key, so it could read whatever is sealed.
    fn own_label(&self) -> io::Result<Label> {
        let label = self.flow.label();
        match label.tags().any(Tag::is_foreign) {
            true => Err(io::Error::other("it has read another owner's data, which cannot be kept")),
            false => Ok(Label::clone(&label)),
        }
    }
}
