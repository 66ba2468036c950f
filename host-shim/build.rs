//! Puts the module where the binary embeds it from. `warmpath-module` says why it is built there.

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let out = std::env::var_os("OUT_DIR").expect("cargo sets this for build scripts");
    let module = std::path::Path::new(&out).join("warmpath.wasm");
    std::fs::write(module, warmpath_module::WASM)
}
