//! The ways in which a request body can fail to be read.

/// The most arrays and objects that may enclose a value, counting the body itself.
pub const MAX_DEPTH: usize = 128;

/// Why nothing could be read from a body.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unreadable {
    /// The body is empty, or only whitespace.
    #[error("the body is empty")]
    Empty,
    /// The syntax is wrong, or the body ends early.
    #[error("the body is not JSON")]
    NotJson,
    /// Arrays and objects nest beyond [`MAX_DEPTH`].
    #[error("the body nests more than {MAX_DEPTH} levels deep")]
    TooDeep,
    /// The body is some other JSON value.
    #[error("the body is not a JSON object")]
    NotAnObject,
    /// Data follows the object. Go's decoder would read the object and ignore the rest.
    #[error("the body has more data after its JSON object")]
    TrailingData,
    /// The body is in UTF-16 or UTF-32, which Python's parser would read.
    #[error("the body is in UTF-16 or UTF-32, and must be in UTF-8")]
    NotUtf8,
    /// The body is compressed. SGLang would inflate it if one of its own headers said so.
    #[error("the body is compressed, and Content-Encoding does not say how")]
    Compressed,
    /// Some engines would read a key such as `Model`, and others would not.
    #[error("a field's name must be in lower case")]
    AmbiguousCase,
}

impl Unreadable {
    /// Whether an engine might read such a body. If none can, it is safe to let the engine judge it.
    pub fn an_engine_might_read(self) -> bool {
        !matches!(self, Self::Empty | Self::NotJson | Self::NotAnObject)
    }
}
