//! Reads what routing needs from a request body, in one pass and without building a tree.
//!
//! The model reads tools, then the system prompt, then messages, but JSON may give them in any
//! order, and may name the model last. So each top-level field is cut into pieces that are hashed
//! on their own as they go by. Only at the end are the pieces put in order and chained into
//! [blocks](crate::model::Block), which touches one hash per block and none of the text.

mod api;
pub mod compression;
mod content;
mod digest;
mod encoding;
mod engines;
mod fields;
mod form;
mod hash;
pub mod headers;
mod hints;
mod json;
pub mod multipart;
pub mod objects;
mod output;
pub mod reply;
pub mod route;
mod section;
mod splice;
mod stages;
mod steering;
mod string;
mod template;
pub mod tokens;
mod values;

pub use self::engines::Engines;
use self::fields::{Case, Fields};
pub use self::form::FormSteering;
use self::json::{Kind, Reader};
use self::section::Sections;
pub use self::splice::{Bootstrap, Spliced};
pub use self::steering::Steering;
use self::string::Page;
use crate::model::messages::Engine;
use crate::model::{Api, Delivery, Prompt, Request, Unreadable};

/// The weight of a full block: 256 bytes of text, or 64 token ids.
pub const BLOCK_WEIGHT: u32 = 256;
/// The most blocks in a prompt. Beyond them only its size grows.
pub const MAX_BLOCKS: usize = 16_384;
/// The most bytes kept of a model's name.
pub const MAX_MODEL_BYTES: usize = 1024;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// What a request asks for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inspection {
    /// The model, if a non-empty string names one. Cut to [`MAX_MODEL_BYTES`].
    pub model: Option<String>,
    /// Whether the reply will be streamed.
    pub stream: bool,
    /// The most tokens that one answer may have.
    pub max_tokens: Option<u32>,
    /// How many answers are generated, for all prompts together.
    pub sequences: u32,
    /// `nvext.agent_hints.priority`, if it is a whole number in range.
    pub priority: Option<i32>,
    /// `nvext.agent_hints.strict_priority`, likewise.
    pub strict_priority: Option<u32>,
    /// Whether a streamed reply is to end with its usage.
    pub includes_usage: bool,
    /// The [key](crate::response_key) of `previous_response_id`, or else of `conversation`.
    pub previous_response: Option<u64>,
    /// Whether llama.cpp is to take commands for it while it runs.
    pub is_controllable: bool,
    /// Whether the engine is to work on after its reply has ended.
    pub is_background: bool,
    /// The prompt. Empty if it is absent or has an unexpected type.
    pub prompt: Prompt,
    /// The length of a prompt that could not be cut into blocks.
    pub unread_bytes: u32,
    /// The fields that need `trust_hints`.
    pub steering: Steering,
    /// A field that needs prefill and decode on one replica.
    pub unsplittable: Option<&'static str>,
}

type Result<T, E = Unreadable> = std::result::Result<T, E>;

/// Inspects one body after another, reusing its buffers, which grow to about 4 MiB at most.
#[derive(Default)]
pub struct Inspector {
    page: Box<Page>,
    sections: Sections,
}

impl Inspector {
    /// Reads a whole body for an unknown engine, in time linear in its length.
    pub fn inspect(&mut self, api: Api, body: &[u8]) -> Result<Inspection, Unreadable> {
        self.inspect_for(api, body, &|_| Engines::default())
    }

    /// Reads it as the engines of its model would.
    pub fn inspect_for(
        &mut self,
        api: Api,
        body: &[u8],
        engines_of: &dyn Fn(Option<&str>) -> Engines,
    ) -> Result<Inspection, Unreadable> {
        let mut fields = self.read(api, body, Case::Exact)?;
        let mut engines = engines_of(fields.model.as_deref());
        if fields.has_other_case && !engines.are_none(&[Engine::Ollama, Engine::Unknown]) {
            // Ollama ignores case. Read so, the body may name another model.
            fields = self.read(api, body, Case::Ignored)?;
            engines = engines_of(fields.model.as_deref());
            let ignoring: &[Engine] = match api.is_ollamas() {
                true => &[Engine::Ollama, Engine::Unknown],
                false => &[Engine::Ollama],
            };
            if !engines.are_all(ignoring) {
                return Err(Unreadable::AmbiguousCase);
            }
        }
        Ok(fields.sum_up(api, engines, &mut self.sections))
    }

    fn read(&mut self, api: Api, body: &[u8], case: Case) -> Result<Fields> {
        encoding::check(body)?;
        let body = body.strip_prefix(BYTE_ORDER_MARK).unwrap_or(body);
        let json = &mut Reader::new(body, &mut self.page);
        if json.at_end() {
            return Err(Unreadable::Empty);
        }
        if json.peek()? != Kind::Object {
            json.skip()?;
            json.finish()?;
            return Err(Unreadable::NotAnObject);
        }
        self.sections.clear();
        let fields = Fields::read(json, api, case, &mut self.sections)?;
        json.finish().or(Err(Unreadable::TrailingData))?;
        Ok(fields)
    }
}

/// A key as Go's decoder compares it, if that differs from how it is written.
fn lower_case(name: &[u8]) -> Option<Vec<u8>> {
    if !name
        .iter()
        .any(|byte| byte.is_ascii_uppercase() || !byte.is_ascii())
    {
        return None;
    }
    // The Kelvin sign and the long s are the only other letters that fold to ASCII.
    let name = str::from_utf8(name)
        .ok()?
        .replace('\u{212a}', "k")
        .replace('\u{17f}', "s");
    Some(name.to_ascii_lowercase().into())
}

impl Request {
    /// The request that a body sent to `api` makes.
    pub fn new(api: Api, inspection: Inspection) -> Self {
        let mut request = Self::default();
        request.read(api, inspection);
        request
    }

    /// Fills in what its body says.
    pub fn read(&mut self, api: Api, inspection: Inspection) {
        self.delivery = match (inspection.stream, api) {
            (false, _) => Delivery::Whole,
            (true, Api::Responses | Api::Messages) => Delivery::AnnouncedStream,
            (true, _) => Delivery::Stream,
        };
        self.max_tokens = inspection.max_tokens.or(api.has_no_output().then_some(0));
        (self.api, self.sequences) = (api, inspection.sequences);
        self.unread_bytes = inspection.unread_bytes;
        self.unsplittable = inspection.unsplittable;
        self.model = inspection.model;
        self.prompt = inspection.prompt;
        self.priority = inspection.priority;
        self.strict_priority = inspection.strict_priority;
        self.is_controllable = inspection.is_controllable;
        self.is_background = inspection.is_background;
        self.response = self.response.or(inspection.previous_response);
    }
}
