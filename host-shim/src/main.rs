//! The `warmpath` binary.

// glibc's returns a prompt's pages at once, and the picker's next prompt faults them in again.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    warmpath::run(include_bytes!(concat!(env!("OUT_DIR"), "/warmpath.wasm")))
}
