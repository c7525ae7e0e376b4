//! PID 1 of the guest: keys, labels and the gateway.

fn main() {}
