//! The host's half of the GHCB protocol, and PVALIDATE.

use std::ops::Range;

use cloister_boot::Pvalidate;

use crate::machine::{Machine, Page, pages};

const FRAME: u64 = 0x000f_ffff_ffff_f000;

impl Machine {
    pub fn vmgexit(&mut self, msr: u64) -> u64 {
        let page = msr & FRAME;
        if msr & 0xfff == 0x100 {
            self.host.asked_to_stop = true;
            return msr;
        }
        match (msr & 0xfff, self.host.refuses()) {
            (0x002, refuses) => (if refuses { 1 } else { 2 }) << 48 | 1 << 32 | 51 << 24 | 0x001,
            (0x012, true) => !0xfff | 0x013,
            (0x012, false) => {
                assert!(self.all_are(page..page + 1, Page::Shared));
                self.ghcb = Some(page);
                page | 0x013
            }
            (0x014, true) => 1 << 32 | 0x015,
            (0x014, false) => {
                assert_eq!(msr >> 52, 2, "only sharing is expected here");
                assert_eq!(self.pages.insert(page, Page::Shared), None, "a page that was in use was shared");
                0x015
            }
            (0x000, refuses) => {
                assert_eq!(self.ghcb, Some(msr), "the GHCB is not the registered one");
                self.serve(refuses);
                msr
            }
            _ => panic!("unknown request {msr:#x}"),
        }
    }

    pub fn pvalidate(&mut self, range: Range<u64>) -> Pvalidate {
        let size = range.end - range.start;
        assert!(range.start.is_multiple_of(size));
        if size > 0x1000 && self.host.small_pages {
            return Pvalidate { code: 6, unchanged: false };
        }
        if self.all_are(range.clone(), Page::Private) {
            return Pvalidate { code: 0, unchanged: true };
        }
        assert!(self.all_are(range.clone(), Page::Assigned), "{range:x?} is not the guest's");
        self.stale.extend(pages(range.clone()).flat_map(|page| [page, page + 0xfff]));
        self.set(range, Page::Private);
        Pvalidate { code: 0, unchanged: false }
    }

    fn serve(&mut self, refuses: bool) {
        assert_eq!(self.load(0xff8) >> 16, 2, "wrong protocol version or usage");
        let [code, info, _] = [0x390, 0x398, 0x3a0].map(|field| self.field(field));
        let mut rax = None;
        match code {
            _ if refuses => {}
            0x7b if info & 1 == 1 => {
                assert_eq!(info & 0x7e, 0x40);
                rax = Some(self.host.port_in((info >> 16) as u16));
            }
            0x7b => {
                assert_eq!(info & 0xe, 0, "string and repeated I/O are not expected");
                let value = self.field(0x1f8) as u32;
                self.host.port_out((info >> 16) as u16, info >> 4 & 7, value);
            }
            0x8000_0010 => self.change_page_states(),
            _ => panic!("unknown exit {code:#x}"),
        }
        self.store(0x1f8, rax.unwrap_or(0).into());
        self.store(0x398, refuses.into());
        self.store(0x3a0, 0);
        self.store(0x3f0, u64::from(rax.is_some()) << 63);
        self.store(0x3f8, 3 << (0x398 / 8 - 64));
    }

    fn change_page_states(&mut self) {
        assert_eq!(self.field(0x3a8).checked_sub(0x800), self.ghcb, "the request must lie in the shared buffer");
        let header = self.load(0x800);
        let (first, last) = (header & 0xffff, header >> 16);
        assert!(last < 253);
        let end = if self.host.piecemeal { first + 1 } else { last + 1 };
        for index in first..end.min(last + 1) {
            let entry = self.load(0x808 + 8 * index);
            let size = match entry & !FRAME {
                0x0010_0000_0000_0000 => 4 << 10,
                0x0110_0000_0000_0000 => 2 << 20,
                _ => panic!("{entry:#x} does not ask for a private page"),
            };
            assert!((entry & FRAME).is_multiple_of(size));
            for page in pages(entry & FRAME..(entry & FRAME) + size) {
                assert_ne!(*self.pages.entry(page).or_insert(Page::Assigned), Page::Shared);
            }
        }
        self.store(0x800, last << 16 | end);
    }

    fn field(&mut self, offset: u64) -> u64 {
        let bit = offset / 8;
        assert_eq!(self.load(0x3f0 + bit / 64 * 8) >> (bit % 64) & 1, 1, "field {offset:#x} is not marked valid");
        self.load(offset)
    }

    fn load(&mut self, offset: u64) -> u64 {
        crate::number(self.in_ghcb(offset))
    }

    fn store(&mut self, offset: u64, value: u64) {
        self.in_ghcb(offset).copy_from_slice(&value.to_le_bytes());
    }

    fn in_ghcb(&mut self, offset: u64) -> &mut [u8] {
        self.host.shared(self.ghcb.expect("no GHCB is registered") + offset, 8)
    }
}
