//! The HTTP exchange: what to buffer, edit, pause, resume and answer.
//!
//! A proxy implements [`Host`] and reports its events to a [`Worker`]. The worker keeps one record
//! for each exchange, and asks the router where each request goes.
//!
//! | File | Does |
//! |---|---|
//! | `worker` | Takes the host's events, and holds the table of exchanges |
//! | `state` | The record of an exchange, its states, and the only way to end it |
//! | `request`, `reply` | The state changes before and after the request is sent |
//! | `draft` | Reads and checks the request |
//! | `pacer` | Makes large bodies take turns |
//! | `tenant` | Finds its tenant, and swaps the client's key for the engines' |
//! | `alias` | Gives a request for an alias its target's model, and its reply the alias again |
//! | `forward` | Addresses the request to its replica |
//! | `prefill`, `transfer`, `release` | Have a second replica prefill it, on SGLang and on vLLM |
//! | `relay`, `leg` | Send a streamed request apart from the client's stream, and again if it breaks |
//! | `downstream`, `placeholder` | Keep that client's stream open, and write into it |
//! | `reader`, `usage`, `objects` | Read the reply |
//! | `recorder`, `annotations` | Note each step, for the shim, the reply's headers and the access log |
//! | `shim` | Keeps the link to the shim |

mod alias;
mod annotations;
mod context;
mod downstream;
mod draft;
mod forward;
mod host;
mod leg;
mod objects;
mod pacer;
mod placeholder;
mod prefill;
mod reader;
mod recorder;
mod relay;
mod release;
mod reply;
mod request;
mod shim;
mod state;
mod tenant;
mod transfer;
mod usage;
mod worker;

pub use self::annotations::LOG_FIELDS;
pub use self::host::{
    Action, Call, DESTINATION_HEADER, Event, Headers, Host, MAX_CALL_REPLY_BYTES, Property, Side,
    StreamId, Visibility,
};
pub use self::worker::Worker;
