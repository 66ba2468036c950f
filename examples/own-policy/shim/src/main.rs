//! Every command of `warmpath`, with the policy `pack` and the module that holds it.

fn main() -> std::process::ExitCode {
    own_policy::register();
    warmpath::run(include_bytes!(concat!(env!("OUT_DIR"), "/warmpath.wasm")))
}
