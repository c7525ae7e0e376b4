//! An ordinary VM. It checks the same hash table as an SEV-SNP guest, but has no defence against its host.

use core::ops::Range;

use crate::{Cpu, Platform, Refusal, Width};

pub struct Plain<C>(C);

impl<C: Cpu> Plain<C> {
    pub fn new(cpu: C) -> Self {
        Self(cpu)
    }
}

impl<C: Cpu> Platform for Plain<C> {
    const NAME: &str = "plain VM";

    fn cpu(&mut self) -> &mut impl Cpu {
        &mut self.0
    }

    fn open(&mut self) -> Result<(), Refusal> {
        Ok(())
    }

    fn port_in(&mut self, port: u16) -> Result<u32, Refusal> {
        Ok(self.0.port_in(port))
    }

    fn port_out(&mut self, port: u16, width: Width, value: u32) -> Result<(), Refusal> {
        self.0.port_out(port, width, value);
        Ok(())
    }

    fn claim(&mut self, _: Range<u64>) -> Result<(), Refusal> {
        Ok(())
    }

    fn stop(&mut self) {}
}
