/* 64 KiB that end at 4 GiB. The code runs where it lies, so all state is on the stack. */
ENTRY(reset_vector)

SECTIONS {
    . = 0xffff0000;
    .text : { *(.text .text.*) }
    .rodata : { *(.rodata .rodata.* .data.rel.ro .data.rel.ro.* .got .got.plt) }
    .data : { *(.data .data.* .bss .bss.*) }
    ASSERT(SIZEOF(.data) == 0, "the ROM cannot hold variables; build it with the RUSTFLAGS in src/lib.rs")

    . = 0xfffff000;
    .reset : { KEEP(*(.reset)) }

    /DISCARD/ : { *(.eh_frame .eh_frame_hdr .gcc_except_table .gcc_except_table.* .note .note.* .comment) }
}
