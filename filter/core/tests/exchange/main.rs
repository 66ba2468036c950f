//! The HTTP exchange against a fake Envoy, on virtual time. It runs natively and as wasm.

mod aliases;
mod cancellation;
mod envoy;
mod evictions;
mod fallbacks;
mod host;
mod host_calls;
mod prefill;
mod queueing;
mod records;
mod relay;
mod replies;
mod requests;
mod retries;
mod splits;
mod tenants;
mod transfers;
mod uploads;
