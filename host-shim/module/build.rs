//! Compiles the filter to wasm.

fn main() {
    let inputs = [
        "../../filter/src",
        "../../filter/Cargo.toml",
        "../../filter/core/src",
        "../../filter/core/Cargo.toml",
        "../../Cargo.toml",
        "../../Cargo.lock",
    ];
    warmpath_build::module("warmpath-filter", &inputs);
}
