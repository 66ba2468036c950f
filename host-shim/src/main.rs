//! The `warmpath` binary.

fn main() -> std::process::ExitCode {
    warmpath::run(include_bytes!(concat!(env!("OUT_DIR"), "/warmpath.wasm")))
}
