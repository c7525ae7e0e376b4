//! Links the binary as a flat ROM.

fn main() {
    println!("cargo::rerun-if-changed=rom/link.ld");
    let script = concat!("-T", env!("CARGO_MANIFEST_DIR"), "/rom/link.ld");
    for argument in ["-nostdlib", "-static", "-no-pie", "-Wl,--build-id=none,-z,norelro,--oformat=binary", script] {
        println!("cargo::rustc-link-arg-bins={argument}");
    }
}
