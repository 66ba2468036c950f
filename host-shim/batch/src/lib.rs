//! Batch jobs: OpenAI's Files and Batch APIs, and a consumer of llm-d-async's queue.
//!
//! Each line of a job goes through the proxy as an ordinary request, marked as batch work. The proxy
//! decides when and where it runs. This crate decides which lines are open, and keeps their results.
//!
//! Each module uses only those above it in this table.
//!
//! | Module | Job |
//! |---|---|
//! | `host` | What the shim supplies: the clock, the secret key, and the way to the proxy |
//! | `store` | Bytes that outlive the process, in a directory or in Redis |
//! | `records` | Files, batches and jobs, as they are stored |
//! | `catalog` | Reads, changes and expires the records |
//! | `lines` | Reads stored content line by line |
//! | `order` | Orders lines by shared prefix |
//! | `input` | Validates an input file |
//! | `delivery` | Sends one request until it has an answer |
//! | `results` | A job's output file and error file, which are also its journal |
//! | `window` | Divides the open requests among the jobs |
//! | `job` | Runs one job |
//! | `runner` | Chooses the jobs that run |
//! | `queue` | Consumes llm-d-async's queue |
//! | `api` | Serves `/v1/files` and `/v1/batches` |
//! | `service` | Joins them all |

mod api;
mod catalog;
mod delivery;
mod host;
mod input;
mod job;
mod lines;
mod order;
mod queue;
mod records;
mod results;
mod runner;
mod service;
pub mod store;
mod window;

pub use self::api::ClientAddress;
pub use self::host::{Host, Progress, SendError, TenantError};
pub use self::service::Service;
