//! Batch jobs through their API, on a real directory and virtual time, with a scripted proxy.

mod api;
mod crashes;
mod input;
mod jobs;
mod order;
mod rig;
mod store;
