//! The runs that can still be asked after. ACP names a run by a UUID, which a task's id need not be.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::run::Run;

const MAX_RUNS: usize = 10_000;
/// Of the answers that came as bare messages, which the agent cannot be asked for again.
const MAX_WEIGHT: usize = 64 << 20;

/// When it is full, the run that was used longest ago is forgotten.
#[derive(Default)]
pub struct Runs(Mutex<VecDeque<(Run, usize)>>);

impl Runs {
    pub(super) fn get(&self, id: &str) -> Option<Run> {
        self.lock().iter().find(|(run, _)| run.id() == id).map(|(run, _)| run.clone())
    }

    pub(super) fn remember(&self, run: &Run) {
        let outline = run.outline();
        let weight = outline.weight();
        let mut runs = self.lock();
        runs.retain(|(other, _)| other.id() != run.id());
        runs.push_front((outline, weight));
        let mut total = 0;
        let fitting = runs.iter().take(MAX_RUNS).take_while(|(_, weight)| {
            total += weight;
            total <= MAX_WEIGHT
        });
        let fitting = fitting.count();
        runs.truncate(fitting);
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<(Run, usize)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_run_used_longest_ago_makes_room() {
        let [used, idle, new] = [(); 3].map(|()| Run::new("echo".into(), None).unwrap());
        let runs = Runs(Mutex::new([(idle.clone(), MAX_WEIGHT), (used.clone(), 0)].into()));
        runs.remember(&used);
        assert!(runs.get(idle.id()).is_some());
        let mut answered = new.clone();
        answered.absorb(&serde_json::json!({"parts": [{"text": "hello"}]})).unwrap();
        runs.remember(&answered);
        assert_eq!([used, idle, new].map(|run| runs.get(run.id()).is_some()), [true, false, true]);
    }
}
