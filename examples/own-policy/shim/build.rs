//! Builds the module that the binary embeds.

fn main() {
    let inputs = [
        "../module",
        "../../../filter/src",
        "../../../filter/core/src",
        "../../../Cargo.lock",
    ];
    warmpath_build::module("own-policy", &inputs);
}
