//! DIDs, signed statements and the attested channel.
