//! Tests that need system programs on `PATH`. `.ci/run` installs them.

mod kubernetes;
