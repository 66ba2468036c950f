//! Builds a filter for wasm32 from a build script, so that an ordinary `cargo build` can embed it.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

const TARGET: &str = "wasm32-unknown-unknown";

/// Builds the workspace's `package` into `$OUT_DIR/warmpath.wasm`, and again whenever one of the
/// paths in `inputs` changes.
pub fn module(package: &str, inputs: &[&str]) {
    // Lints need no module, and building one takes longer than they do.
    if cfg!(clippy) {
        println!("cargo::rerun-if-changed=build.rs");
        let module = variable("OUT_DIR").join("warmpath.wasm");
        return std::fs::write(module, []).expect("OUT_DIR is writable");
    }
    for input in inputs {
        println!("cargo::rerun-if-changed={input}");
    }
    if let Err(cause) = install_target().and_then(|()| build_module(package)) {
        println!("cargo::error={cause}");
    }
}

fn install_target() -> Result<(), String> {
    let libraries = Command::new(variable("RUSTC"))
        .args(["--print", "target-libdir", "--target", TARGET])
        .output()
        .map_err(|error| format!("cannot run rustc: {error}"))?;
    if Path::new(String::from_utf8_lossy(&libraries.stdout).trim()).exists() {
        return Ok(());
    }
    let add = ["target", "add", TARGET];
    match Command::new("rustup").args(add).status() {
        Ok(status) if status.success() => Ok(()),
        _ => Err(format!(
            "the {TARGET} target is missing; run `rustup target add {TARGET}`"
        )),
    }
}

fn build_module(package: &str) -> Result<(), String> {
    let out = variable("OUT_DIR");
    // The outer cargo has locked its target directory. This one is shared by all of its profiles.
    let directory = out.ancestors().nth(4).unwrap_or(&out).join("module");
    let status = Command::new(variable("CARGO"))
        .args(["build", "--profile=wasm", "--package", package])
        .args(["--target", TARGET, "--target-dir"])
        .arg(&directory)
        // The outer build's flags and linter are meant for the native code.
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+simd128")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .map_err(|error| format!("cannot run cargo: {error}"))?;
    if !status.success() {
        return Err(format!(
            "the filter did not build; `cargo build -p {package} --target {TARGET}` shows why"
        ));
    }
    let module = format!("{TARGET}/wasm/{}.wasm", package.replace('-', "_"));
    std::fs::copy(directory.join(module), out.join("warmpath.wasm"))
        .map(drop)
        .map_err(|error| format!("cannot copy the module: {error}"))
}

fn variable(name: &str) -> PathBuf {
    env::var_os(name)
        .expect("cargo sets this for build scripts")
        .into()
}
