//! IPv4 and IPv6 addresses, without a port or a prefix length.

use std::net::{Ipv4Addr, Ipv6Addr};

use super::context::{Label, at, before, is_word, run};

const MAX_V4_LENGTH: usize = 15;
const MAX_V6_LENGTH: usize = 45;
const VERSION_WORDS: &str = "assembly build chapter firmware kernel oid release rev revision section v ver version";

pub(super) fn end(text: &[u8], start: usize) -> Option<usize> {
    v4_end(text, start).or_else(|| v6_end(text, start))
}

fn v4_end(text: &[u8], start: usize) -> Option<usize> {
    if !text[start].is_ascii_digit() || (before(text, start, 1) == b'.' && before(text, start, 2).is_ascii_digit()) {
        return None;
    }
    let written = candidate(text, start, MAX_V4_LENGTH, |byte| byte.is_ascii_digit() || byte == b'.')?;
    let address: Ipv4Addr = written.parse().ok()?;
    let end = start + written.len();
    // "This network", loopback and netmasks are the same for everyone.
    let is_anyones = matches!(address.octets()[0], 0 | 127 | 255);
    (!is_anyones && !is_word(at(text, end)) && !is_version(text, start, address)).then_some(end)
}

fn is_version(text: &[u8], start: usize, address: Ipv4Addr) -> bool {
    let name = || text[..start - 1].iter().rev().take(32).take_while(|byte| byte.is_ascii_alphabetic());
    match (before(text, start, 2), before(text, start, 1)) {
        // A bound, as in `(>= 1.2.3.4)`, and the same with an epoch, as in `(>= 1:1.2.3.4)`.
        (_, b' ') if is_bound(&text[..start]) => true,
        (b'0'..=b'9', b':') if is_bound(&text[..start - 2]) => true,
        // A requirement, as in `name==1.2.3.4`.
        (b'=' | b'>' | b'<' | b'~', b'=') => true,
        // A product, as in `Chrome/120.0.0.0`.
        (_, b'/') => name().last().is_some_and(u8::is_ascii_uppercase),
        // A package, as in `name-1.2.3.4`.
        (b'a'..=b'z', b'-') => address.octets()[0] < 10,
        _ => Label::before(text, start).ends_with(VERSION_WORDS),
    }
}

fn is_bound(text: &[u8]) -> bool {
    matches!(text, [.., b'>' | b'<' | b'~', b'=', b' '] | [.., b'<', b'<', b' '])
}

fn v6_end(text: &[u8], start: usize) -> Option<usize> {
    if !(text[start].is_ascii_hexdigit() || text[start..].starts_with(b"::")) || follows_group(text, start) {
        return None;
    }
    // With room for a port, which logs often add without brackets.
    let written = candidate(text, start, MAX_V6_LENGTH + 6, |byte| byte.is_ascii_hexdigit() || b":.".contains(&byte))?;
    let without_port = written.rsplit_once(':').filter(|(_, port)| port.bytes().all(|byte| byte.is_ascii_digit()));
    let written = [written, without_port.map_or("", |(address, _)| address)]
        .into_iter()
        .find(|written| written.parse::<Ipv6Addr>().is_ok_and(|address| !address.to_canonical().is_loopback()))?;
    // Slices such as `1::2`, paths such as `face::add` and bytes with colons between them all parse as addresses.
    let groups = || written.split(':').filter(|group| !group.is_empty());
    let has_full_group = groups().any(|group| group.len() >= 4);
    let has_prefix = groups().count() > 2 || (groups().count() == 2 && written.starts_with(['2', 'f', 'F', ':']));
    let has_digit = written.bytes().any(|byte| byte.is_ascii_digit());
    let end = start + written.len();
    (has_full_group && has_prefix && has_digit && !is_word(at(text, end))).then_some(end)
}

/// True in the middle of a longer row of groups, such as a fingerprint, but not after a label such as `addr:`.
fn follows_group(text: &[u8], start: usize) -> bool {
    let word = || text[..start - 1].iter().rev().take(5).take_while(|byte| is_word(**byte));
    before(text, start, 1) == b':' && (1..=4).contains(&word().count()) && word().all(u8::is_ascii_hexdigit)
}

/// The run of allowed bytes at `start`, less the dots that end a sentence. A run that is too long stays too long.
fn candidate(text: &[u8], start: usize, limit: usize, is_allowed: fn(u8) -> bool) -> Option<&str> {
    let bytes = &text[start..][..run(text, start, limit + 2, is_allowed)];
    Some(str::from_utf8(bytes).ok()?.trim_end_matches('.'))
}

#[cfg(test)]
mod tests {
    use crate::personal::Kind::IpAddress;
    use crate::personal::tests::check;

    #[test]
    fn finds_both_versions() {
        check(IpAddress, "«192.0.2.7». http://«198.51.100.20»:8080/ «10.0.0.1»-«10.0.0.9» ida@«203.0.113.5»/24");
        check(IpAddress, "[«2001:db8::1»]:443 addr:«fe80::1»%eth0 «::ffff:192.0.2.7» «2001:DB8:0:0:1:2:3:4»:51234");
        check(IpAddress, "from «2001:db8::7»: refused");
    }

    #[test]
    fn leaves_addresses_that_are_the_same_for_everyone() {
        check(IpAddress, "127.0.0.1 0.0.0.0 255.255.255.0 ::1 :: ::ffff:127.0.0.1");
    }

    #[test]
    fn leaves_near_misses() {
        check(IpAddress, "192.0.2.256 1.3.6.1.4.1 192.0.2 v1.2.3.4 version 1.2.3.4 Chrome/120.0.0.0 a==1.2.3.4");
        check(IpAddress, "tool-1.2.3.4.tar 12:30:45 x[1::2] face::add 00:1a:2b:3c:4d:5e 00:1a:2b:3c:4d:5e:6f:70");
        check(IpAddress, "Depends: one (>= 1:1.2.3.4), two (<< 2.0.10.4)");
        check(IpAddress, "1a2b:1a2b:1a2b:1a2b:1a2b:1a2b:1a2b:1a2b:1a2b:1a2b");
    }
}
