//! The untrusted side: starts sandboxes and relays their ciphertext.
