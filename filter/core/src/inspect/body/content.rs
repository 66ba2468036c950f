//! Cuts the fields of a prompt into pieces.
//!
//! In every API, messages, content parts and tool results have the same form, here called an
//! *item*: an object with a *body*, which is text or more items, and with *metadata* such as a
//! role, tool calls or media. The body is cut into blocks as it is read, so texts that start alike
//! share their first blocks. The metadata is hashed whole, and put in front of the body when the
//! item ends. A field is recognised by its key alone, since `type` may come last.

use super::anchors::OpenText;
use super::digest::Keys;
use super::hash::{self, Digest};
use super::json::{Kind, Reader, Result};
use super::memo::{List, Memo};
use super::section::{Mark, Section, sum};
use super::values::each;
use crate::inspect::limits::BLOCK_WEIGHT;
use crate::model::{Size, TOKEN_ID_WEIGHT};

const BLOCK_TOKEN_IDS: u32 = BLOCK_WEIGHT / TOKEN_ID_WEIGHT;
/// Claude Code's system prompt starts with a block that has this prefix and differs in every
/// request. Some engines drop that block.
const BILLING_HEADER: &[u8] = b"x-anthropic-billing-header";

const NO_SIZE: Size = Size {
    text_bytes: 0,
    token_ids: 0,
    media_items: 0,
};
const MEDIA_ITEM: Size = Size {
    media_items: 1,
    ..NO_SIZE
};

/// What a value should hold. Null is accepted for every shape.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    /// A list of tool definitions.
    Tools,
    /// One tool definition.
    Tool,
    /// A list of items.
    Messages,
    /// One item.
    Message,
    /// A list of items, or a string that stands for a message from the user.
    ResponsesInput,
    /// A string, an item, or a list of those.
    Content,
    /// Content in which a block may be the billing header.
    AnthropicSystem,
    /// The text of a block of `AnthropicSystem`.
    AnthropicSystemText,
    /// A list of prompts, each a list of items or one item.
    Conversations,
    /// A string, token ids, or a list of those.
    Batch,
    /// Like `Batch`, but a prompt may also mix strings with ids, or be an item.
    MixedBatch,
    /// The token ids of part of a prompt.
    Ids,
    /// A prompt's embeddings, as a matrix or a string, or a list of those.
    Embeds,
    /// An image, sound or video in any encoding, or a list of those.
    Media,
}

/// Consumes the value of a top-level field into its `section`.
pub fn read_field(
    json: &mut Reader,
    shape: Shape,
    section: &mut Section,
    memo: Option<&mut Memo>,
) -> Result<()> {
    let before = json.unread();
    let list = match shape {
        Shape::Tools => Some((List::Tools, Shape::Tool)),
        Shape::Messages | Shape::ResponsesInput => Some((List::Messages, Shape::Message)),
        _ => None,
    };
    match memo.zip(list) {
        Some((memo, (list, element))) if json.peek()? == Kind::Array => {
            memo.read_list(json, list, section, |json, run| read(json, element, run))?;
        }
        _ => read(json, shape, section)?,
    }
    section.written_bytes = u32::try_from(before - json.unread()).unwrap_or(u32::MAX);
    if shape == Shape::Ids {
        section.prompts = 0;
    }
    Ok(())
}

/// Consumes a value into `section`, which is rejected if the value does not have that shape.
fn read(json: &mut Reader, shape: Shape, section: &mut Section) -> Result<()> {
    use Shape::*;
    match (shape, json.peek()?) {
        (_, Kind::Null) => json.skip(),

        (Tools, Kind::Array) => list(json, Tool, section),
        (Messages | ResponsesInput, Kind::Array) => list(json, Message, section),
        (Content | AnthropicSystem | Media, Kind::Array) => list(json, shape, section),
        (Batch | MixedBatch | Ids, Kind::Array) => batch(json, shape, section),
        (Conversations, Kind::Array) => each(json, |json| {
            section.prompts = section.prompts.saturating_add(1);
            read(json, Content, section)
        }),
        (Embeds, Kind::Array | Kind::String) => embeds(json, section),

        (Content | AnthropicSystem, Kind::String) => text(json, section),
        (Batch | MixedBatch, Kind::String) => {
            section.prompts = 1;
            text(json, section)
        }
        (AnthropicSystemText, Kind::String) => text_unless_billing_header(json, section),
        (ResponsesInput, Kind::String) => user_message(json, section),

        (Message | Content | MixedBatch, Kind::Object) => item(json, Content, section),
        (AnthropicSystem, Kind::Object) => item(json, AnthropicSystemText, section),

        (Tool, Kind::Object) => {
            let tool = Digest::of_field(json, Keys::Protocol)?;
            section.push(tool.hash, text_size(tool));
            Ok(())
        }
        (Media, Kind::String | Kind::Object) => {
            section.push(Digest::of_field(json, Keys::Protocol)?.hash, MEDIA_ITEM);
            Ok(())
        }
        _ => {
            section.reject();
            json.skip()
        }
    }
}

fn list(json: &mut Reader, element: Shape, section: &mut Section) -> Result<()> {
    json.enter()?;
    while json.next_element()? {
        read(json, element, section)?;
    }
    Ok(())
}

fn text(json: &mut Reader, section: &mut Section) -> Result<()> {
    let mut text = OpenText::default();
    let tail = json.string(|page| push_blocks(section, &mut text, page))?;
    push_tail(section, text, tail);
    Ok(())
}

fn text_unless_billing_header(json: &mut Reader, section: &mut Section) -> Result<()> {
    let (mut text, mut verdict) = (OpenText::default(), None);
    let mut is_header = |page: &[u8]| *verdict.get_or_insert(page.starts_with(BILLING_HEADER));
    let set_aside = |section: &mut Section, page: &[u8]| {
        section.billing_block = section.billing_block.then(Digest::of_bytes(page));
    };
    let tail = json.string(|page| match is_header(page) {
        true => set_aside(section, page),
        false => push_blocks(section, &mut text, page),
    })?;
    match is_header(tail) {
        true => set_aside(section, tail),
        false => push_tail(section, text, tail),
    }
    Ok(())
}

fn push_blocks(section: &mut Section, text: &mut OpenText, blocks: &[u8]) {
    for block in blocks.chunks(BLOCK_WEIGHT as usize).map(Digest::of_bytes) {
        section.push(block.hash, text_size(block));
        text.push(block);
    }
}

fn push_tail(section: &mut Section, mut text: OpenText, tail: &[u8]) {
    let (blocks, rest) = tail.as_chunks::<{ BLOCK_WEIGHT as usize }>();
    push_blocks(section, &mut text, blocks.as_flattened());
    let last = Digest::of_bytes(rest);
    let trimmed = match rest.last().is_some_and(u8::is_ascii_whitespace) {
        true => Digest::of_bytes(rest.trim_ascii_end()),
        false => last,
    };
    section.close_text(text, trimmed);
    section.push(last.hash, text_size(last));
}

fn text_size(text: Digest) -> Size {
    Size {
        text_bytes: text.bytes,
        ..NO_SIZE
    }
}

/// Reads a string as a user's message, which is how the next turn's list of items will repeat it.
fn user_message(json: &mut Reader, section: &mut Section) -> Result<()> {
    let start = section.mark();
    text(json, section)?;
    let mut metadata = Metadata::default();
    metadata.add_text(hash::bytes(b"role"), Digest::of_bytes(b"user"));
    metadata.put_at(start, section);
    section.note_user();
    Ok(())
}

/// Reads a list of prompts. A list that holds a token id is one prompt.
fn batch(json: &mut Reader, shape: Shape, section: &mut Section) -> Result<()> {
    let (mut has_ids, mut others) = (false, 0_u32);
    json.enter()?;
    while json.next_element()? {
        if json.peek()? == Kind::Number {
            has_ids = true;
            if token_ids(json, section)? {
                break;
            }
        }
        others = others.saturating_add(1);
        read(json, shape, section)?;
    }
    if has_ids && others > 0 && shape != Shape::MixedBatch {
        section.reject();
    }
    section.prompts = if has_ids { 1 } else { others };
    Ok(())
}

/// Reads a run of token ids, and tells whether their list has ended.
fn token_ids(json: &mut Reader, section: &mut Section) -> Result<bool> {
    let (mut hash, mut token_ids) = (0, 0);
    let has_ended = json.token_ids(|id| {
        (hash, token_ids) = (hash::chain(hash, id), token_ids + 1);
        if token_ids == BLOCK_TOKEN_IDS {
            section.push(hash, ids_size(token_ids));
            (hash, token_ids) = (0, 0);
        }
    })?;
    section.push(hash, ids_size(token_ids));
    Ok(has_ended)
}

/// Each prompt's embeddings count as one media item.
fn embeds(json: &mut Reader, section: &mut Section) -> Result<()> {
    let is_matrix = json.arrays_ahead() == 2;
    let mut prompt = |json: &mut Reader| {
        section.prompts = section.prompts.saturating_add(1);
        section.push(Digest::of_field(json, Keys::Protocol)?.hash, MEDIA_ITEM);
        Ok(())
    };
    match is_matrix {
        true => prompt(json),
        false => each(json, prompt),
    }
}

fn ids_size(token_ids: u32) -> Size {
    Size {
        token_ids,
        ..NO_SIZE
    }
}

/// The keys that can hold an item's body. If an item has several, the greatest is its body.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Body {
    Output,
    Text,
    Content,
}

/// What one of an item's fields is.
enum Field {
    Body(Body),
    Role,
    Type,
    Media,
    /// One media item or a list of them, beside the item's text.
    MediaList,
    /// Media in Anthropic's images and documents, but a mere string in its search results.
    Source,
    Other(Keys),
    /// A field that the model never sees.
    Unseen,
}

impl Field {
    fn named(name: &[u8]) -> Self {
        match name {
            b"content" => Self::Body(Body::Content),
            b"text" | b"prompt_string" => Self::Body(Body::Text),
            b"output" => Self::Body(Body::Output),
            b"role" => Self::Role,
            b"type" => Self::Type,
            b"source" => Self::Source,
            b"image" | b"image_url" | b"image_embeds" | b"video" | b"video_url" | b"audio"
            | b"audio_url" | b"audio_embeds" | b"input_audio" | b"file" | b"file_data"
            | b"file_id" | b"file_url" => Self::Media,
            b"images" | b"image_data" | b"multimodal_data" => Self::MediaList,
            _ => Keys::inside(name).map_or(Self::Unseen, Self::Other),
        }
    }
}

/// Reads a message or a part, whose `text` field has the shape `text_shape`.
fn item(json: &mut Reader, text_shape: Shape, section: &mut Section) -> Result<()> {
    let start = section.mark();
    let mut metadata = Metadata::default();
    let mut body: Option<Body> = None;
    let (mut is_reply, mut is_user) = (false, false);

    json.enter()?;
    while let Some(key) = json.next_key()? {
        let (field, key) = (Field::named(key.name), key.digest.hash);
        match (field, json.peek()?) {
            (Field::Unseen, _) | (_, Kind::Null) => json.skip()?,
            (Field::Body(new), _) => {
                if let Some(old) = body.take_if(|old| *old < new) {
                    metadata.add_body(old, section.take(start));
                }
                let mark = section.mark();
                let shape = if new == Body::Text {
                    text_shape
                } else {
                    Shape::Content
                };
                read(json, shape, section)?;
                match body {
                    Some(_) => metadata.add_body(new, section.take(mark)),
                    None => body = Some(new),
                }
            }
            (Field::Role, Kind::String) => {
                let role = json.word()?;
                is_reply |= role.name == b"assistant";
                is_user |= role.name == b"user";
                metadata.add_text(key, role.digest);
            }
            (Field::Type, Kind::String) => {
                let kind = json.word()?;
                is_reply |= kind.name == b"reasoning";
                // These types are equivalent to a bare string.
                if !matches!(
                    kind.name,
                    b"text" | b"input_text" | b"output_text" | b"message"
                ) {
                    metadata.add_type(key, kind.digest);
                }
            }
            (Field::Media, _) | (Field::Source, Kind::Object) => {
                metadata.add_media(key, Digest::of_field(json, Keys::Protocol)?);
            }
            (Field::MediaList, _) => {
                let mut key = key;
                each(json, |json| {
                    let medium = Digest::of_field(json, Keys::Protocol)?;
                    metadata.add(key, medium.hash, MEDIA_ITEM);
                    // The order of the media matters.
                    key = key.wrapping_add(1);
                    Ok(())
                })?;
            }
            (Field::Role | Field::Type | Field::Source, _) => {
                metadata.add_text(key, Digest::of_field(json, Keys::Protocol)?);
            }
            (Field::Other(keys), _) => metadata.add_text(key, Digest::of_field(json, keys)?),
        }
    }
    if is_reply {
        section.forget_texts(start);
        section.note_reply();
    }
    metadata.put_at(start, section);
    if is_user {
        section.note_user();
    }
    Ok(())
}

/// The fields of an item other than its body, as an unordered set.
#[derive(Default)]
struct Metadata {
    /// The sum of the fields' hashes, if there are any.
    hash: Option<u64>,
    size: Size,
    /// An item counts as one media item, however many of its fields describe the media.
    is_media: bool,
    /// The size of the item's `type`, which approximates a marker in the chat template.
    marker: Size,
}

impl Metadata {
    fn add(&mut self, key: u64, value: u64, size: Size) {
        self.hash = Some(hash::chain(key, value).wrapping_add(self.hash.unwrap_or(0)));
        self.size = sum(self.size, size);
    }

    /// Clients echo `"tool_calls": []` and the like, or not, so a blank field counts as absent.
    fn add_text(&mut self, key: u64, value: Digest) {
        if !value.is_blank() {
            self.add(key, value.hash, text_size(value));
        }
    }

    fn add_type(&mut self, key: u64, value: Digest) {
        self.add(key, value.hash, NO_SIZE);
        self.marker = text_size(value);
    }

    fn add_media(&mut self, key: u64, value: Digest) {
        self.add(key, value.hash, NO_SIZE);
        self.is_media = true;
    }

    /// Adds a body field that a greater one has displaced.
    fn add_body(&mut self, key: Body, (hash, size): (u64, Size)) {
        self.add(key as u64, hash, size);
    }

    fn put_at(self, start: Mark, section: &mut Section) {
        if let Some(hash) = self.hash {
            let own = if self.is_media {
                MEDIA_ITEM
            } else {
                self.marker
            };
            section.prepend(start, hash, sum(self.size, own));
        }
    }
}
