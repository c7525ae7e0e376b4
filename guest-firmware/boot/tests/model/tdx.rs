//! The TDX module, and the host's half of TDG.VP.VMCALL.

use cloister_boot::Registers;
use sha2::{Digest, Sha384};

use crate::machine::{Machine, Page, pages};

impl Machine {
    pub fn tdcall(&mut self, request: Registers) -> Registers {
        match request.rax {
            0 => {
                assert_eq!(request.rcx & !0xfc00, 0, "the host sees more registers than it needs");
                assert_eq!((request.rcx, request.r10), (0xfc00, 0));
                let (r10, r11) = self.vmcall(request);
                Registers { r10, r11, ..request }
            }
            // The upper half of R8 is the most vCPUs that the TD could have.
            1 => {
                Registers { rcx: self.address_width, r8: 64 << 32 | u64::from(self.host.cpus), ..Registers::default() }
            }
            6 => Registers { rax: self.accept(request.rcx), ..Registers::default() },
            leaf => panic!("unknown leaf {leaf}"),
        }
    }

    pub fn extend_rtmr(&mut self, register: u64, digest: [u8; 48]) -> u64 {
        if self.host.refuses() {
            return 0xc000_0100 << 32;
        }
        let register = &mut self.rtmrs[register as usize];
        *register = Sha384::digest([*register, digest].concat()).0;
        0
    }

    fn accept(&mut self, operand: u64) -> u64 {
        let (address, size) = (operand & !7, 0x1000 << (9 * (operand & 7)));
        assert!(address.is_multiple_of(size));
        let range = address..address + size;
        if size > 0x1000 && self.host.small_pages {
            return 0xc000_0b0b_0000_0001;
        }
        if self.all_are(range.clone(), Page::Private) {
            return 0x0000_0b0a << 32 | operand & 7;
        }
        if self.host.piecemeal && !self.all_are(range.clone(), Page::Assigned) {
            self.set(range, Page::Assigned);
            return 0x8000_0200_0000_0092;
        }
        assert!(pages(range.clone()).all(|page| matches!(self.pages.get(&page), None | Some(Page::Assigned))));
        self.set(range, Page::Private);
        0
    }

    fn vmcall(&mut self, Registers { r11, r12, r13, r14, r15, .. }: Registers) -> (u64, u64) {
        match r11 {
            0x1_0003 => self.host.asked_to_stop = true,
            _ if self.host.refuses() => return (1 << 63, 0),
            30 if r13 == 0 && r12 == 4 => return (0, self.host.port_in(r14 as u16).into()),
            30 if r13 == 1 => self.host.port_out(r14 as u16, r12, r15 as u32),
            0x1_0001 => {
                let shared = 1 << (self.address_width - 1);
                assert!(r12 & shared != 0 && (r12 | r13).is_multiple_of(0x1000));
                let done = if self.host.piecemeal { 0x1000 } else { r13 };
                for page in pages(r12 - shared..r12 - shared + done) {
                    assert_eq!(self.pages.insert(page, Page::Shared), None, "a page that was in use was shared");
                }
                if done < r13 {
                    return (1, r12 + done);
                }
            }
            _ => panic!("unknown request {r11:#x}"),
        }
        (0, 0)
    }
}
