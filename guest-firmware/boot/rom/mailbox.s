// ACPI's multiprocessor wakeup: waits at the mailbox in %rdi until the APIC ID in %esi is called, then jumps where told.
// It uses no stack. Command and APIC ID are read as one word, so that they belong to the same request.

.globl wait_at_mailbox
wait_at_mailbox:
    shl $32, %rsi
    or $1, %rsi
1:  pause
    cmp %rsi, (%rdi)
    jne 1b
    mov 8(%rdi), %rax
    movw $0, (%rdi)
    jmp *%rax
