//! Tiny programs that say, through QEMU's exit status, that a firmware started them.

/// The port of QEMU's `isa-debug-exit`.
pub const EXIT_PORT: u8 = 0xf4;
pub const INITRD: &[u8] = b"the measured initrd";

const HEADERS: usize = 0x1000;
const SIZE: usize = 0x2000;
const APPLICATION: u8 = 10;
const DRIVER: u8 = 11;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probe {
    /// The kernel whose hash is in the table.
    Measured = 0x21,
    /// Any other code.
    Impostor = 0x22,
}

impl Probe {
    pub fn from_exit_status(status: i32) -> Option<Self> {
        [Self::Measured, Self::Impostor].into_iter().find(|&probe| status == 2 * probe as i32 + 1)
    }

    /// A bzImage that is also an EFI application, as Linux is.
    pub fn kernel(self) -> Vec<u8> {
        let mut file = self.legacy_kernel();
        add_efi_headers(&mut file, APPLICATION);
        file
    }

    /// A bzImage with its 16-, 32- and 64-bit entry points (Linux's Documentation/arch/x86/boot.rst).
    pub fn legacy_kernel(self) -> Vec<u8> {
        // `mov al, self; out EXIT_PORT, al; hlt` is the same in every mode.
        let code = [0xb0, self as u8, 0xe6, EXIT_PORT, 0xf4];
        let mut file = vec![0; SIZE];
        fill(
            &mut file,
            &[
                (0x1f1, &[(HEADERS / 512 - 1) as u8]),    // setup_sects
                (0x1fe, b"\x55\xaa\xeb\x6aHdrS\x0f\x02"), // a jump over the header, and protocol 2.15
                (0x214, &0x10_0000u32.to_le_bytes()),     // code32_start
                (0x22c, &0x7ff_ffffu32.to_le_bytes()),    // initrd_addr_max
                (0x230, &0x20_0000u32.to_le_bytes()),     // kernel_alignment
                (0x234, &[1, 21, 1, 0]),                  // relocatable, with a 64-bit entry
                (0x238, &2047u32.to_le_bytes()),          // cmdline_size
                (0x258, &0x100_0000u64.to_le_bytes()),    // pref_address
                (0x260, &0x10_0000u32.to_le_bytes()),     // init_size
                // In a plain VM QEMU writes these values. Being there already, they leave the hash as it is under SNP.
                (0x210, &[0xb0, 0x81]),
                (0x218, [0x7ff_f000, INITRD.len() as u32].map(u32::to_le_bytes).as_flattened()),
                (0x224, &[0, 0xfe, 0, 0, 0, 0, 2, 0]),
                (0x26c, &code),
                (HEADERS, &code),
                (HEADERS + 0x200, &code),
            ],
        );
        file
    }

    /// An EFI driver in the ROM of QEMU's `pci-testdev` (UEFI specification, "PCI Option ROMs").
    pub fn option_rom(self) -> Vec<u8> {
        const START: u16 = 512;
        let mut driver = self.legacy_kernel();
        add_efi_headers(&mut driver, DRIVER);
        let mut rom = [&[0; START as usize], &driver[..]].concat();
        let sectors = (rom.len() as u16 / 512).to_le_bytes();
        fill(
            &mut rom,
            &[
                (0x00, b"\x55\xaa"),
                (0x02, &sectors),
                (0x04, &[0xf1, 0x0e, 0, 0, DRIVER, 0, 0x64, 0x86]), // EFI, for x86-64
                (0x16, &START.to_le_bytes()),
                (0x18, &[0x1c]),
                (0x1c, b"PCIR\x36\x1b\x05\0\0\0\x18\0"), // vendor, device and length
                (0x2c, &sectors),
                (0x30, &[3, 0x80]), // EFI code, and the last image
            ],
        );
        rom
    }
}

/// Makes a PE32+ executable with one section and no relocations.
fn add_efi_headers(file: &mut [u8], subsystem: u8) {
    let [headers, size, code] = [HEADERS, SIZE, SIZE - HEADERS].map(|length| (length as u32).to_le_bytes());
    fill(
        file,
        &[
            (0x00, b"MZ"),
            (0x3c, &[0x40]),
            (0x40, b"PE\0\0\x64\x86\x01\0"),            // x86-64, one section
            (0x54, &[0xa0, 0, 0x06, 0x02, 0x0b, 0x02]), // the optional header's size, flags, and its magic
            (0x68, &headers),                           // entry point
            (0x78, &headers),                           // section alignment
            (0x7c, &512u32.to_le_bytes()),              // file alignment
            (0x90, &size),
            (0x94, &headers),
            (0x9c, &[subsystem]),
            (0xc4, &[6]), // data directories, all empty
            (0xf8, b".text"),
            (0x100, [code, headers, code, headers].as_flattened()), // size and place in memory, then in the file
            (0x11c, &0x6000_0020u32.to_le_bytes()),                 // readable code
        ],
    );
}

fn fill(file: &mut [u8], fields: &[(usize, &[u8])]) {
    for (offset, bytes) in fields {
        file[*offset..][..bytes.len()].copy_from_slice(bytes);
    }
}
