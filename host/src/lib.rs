//! The untrusted side: starts sandboxes and relays their ciphertext.

pub mod admit;
pub mod doctor;
pub mod kvm;
pub mod qemu;
pub mod service;
pub mod vm;
