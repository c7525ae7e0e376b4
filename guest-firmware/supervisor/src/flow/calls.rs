//! What stops a runaway chain of agents: limits on hops, on the calls that one request can cause, and on their rate.

use std::time::{Duration, Instant};

use cloister_identity::random;
use cloister_policies::{Agent, PartyName};
use cloister_protocol::limits::Pace;
use cloister_protocol::record::Reason;

use super::{Denied, Flow};
use crate::tasks::lock;

const MINUTE: Duration = Duration::from_secs(60);

/// One compartment's. A child gets a copy, so that neither can sense the other's calls.
#[derive(Clone)]
pub struct Calls {
    /// Names the compartment to its peers.
    caller: [u8; 16],
    hops: u8,
    /// `None` outside a server.
    fan_out: Option<u32>,
    pace: Pace,
}

impl Calls {
    pub fn new(agent: &Agent) -> Self {
        Self { caller: random(), hops: agent.hops, fan_out: None, pace: Pace::default() }
    }

    pub fn inherited(&self) -> Self {
        Self { caller: random(), ..self.clone() }
    }
}

/// Whether one more request fits under the agent's rate.
pub fn keeps_pace(pace: &mut Pace, agent: &Agent) -> bool {
    pace.charge(MINUTE / agent.per_minute.max(1), MINUTE, Instant::now())
}

impl Flow {
    pub fn count_call(&self, peer: &PartyName) -> Result<(), Denied> {
        let fault = {
            let calls = &mut lock(&self.state).calls;
            if calls.hops == 0 {
                Reason::TooManyHops
            } else if calls.fan_out == Some(0) {
                Reason::FanOut
            } else if !keeps_pace(&mut calls.pace, self.policy().agent()) {
                Reason::TooFast
            } else {
                calls.fan_out = calls.fan_out.map(|left| left - 1);
                return Ok(());
            }
        };
        Err(self.refuse(fault, None, peer.into()))
    }

    /// Which request a later call serves cannot be told, so the fewest hops that any came with count.
    pub fn take_request(&self, hops: u8) {
        let calls = &mut lock(&self.state).calls;
        (calls.hops, calls.fan_out) = (calls.hops.min(hops), Some(self.policy().agent().fan_out));
    }

    /// For a call's envelope: who makes it, and the hops that are left after it.
    pub fn caller_and_hops(&self) -> ([u8; 16], u8) {
        let calls = &lock(&self.state).calls;
        (calls.caller, calls.hops.saturating_sub(1))
    }
}
