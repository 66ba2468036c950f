//! Splits a reply's JSON into tokens as it arrives, in chunks that may end anywhere.
//!
//! It accepts one document, lines of JSON, or server-sent events. Unlike the reader of request
//! bodies, it validates nothing and never holds the whole text, so its memory is constant.

/// Longer than any key or number of interest.
const KEPT_BYTES: usize = 32;

pub(crate) enum Token<'a> {
    Open {
        is_array: bool,
    },
    Close,
    /// Cut to [`KEPT_BYTES`].
    Key(&'a [u8]),
    /// A string value, with its approximate decoded length in bytes.
    Text(u64),
    /// A number, `true`, `false` or `null`.
    Literal(&'a [u8]),
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    LineStart,
    /// In a comment of an event stream.
    Comment,
    Between,
    Literal,
    String,
    Escape,
    /// The next punctuation shows whether the string was a key.
    AfterString,
}

#[derive(Default)]
pub(crate) struct Lexer {
    state: State,
    depth: u32,
    kept: Vec<u8>,
    text_bytes: u64,
    /// A `\uXXXX` has about one more digit than its character has bytes.
    unicode_escapes: u64,
}

impl Lexer {
    /// Starts between two tokens, inside up to three objects.
    pub fn inside() -> Self {
        Self {
            state: State::Between,
            depth: 3,
            ..Self::default()
        }
    }

    pub fn read(&mut self, mut rest: &[u8], mut emit: impl FnMut(Token<'_>)) {
        loop {
            if self.state == State::String {
                let end = memchr::memchr3(b'"', b'\\', b'\n', rest).unwrap_or(rest.len());
                let text;
                (text, rest) = rest.split_at(end);
                self.keep(text);
                self.text_bytes += text.len() as u64;
            }
            let Some((&byte, after)) = rest.split_first() else {
                return;
            };
            rest = after;
            self.state = match (self.state, byte) {
                (State::String, b'"') => State::AfterString,
                (State::String, b'\\') => State::Escape,
                // No string holds a line break, so this event was cut short.
                (State::String, _) => {
                    (0..std::mem::take(&mut self.depth)).for_each(|_| emit(Token::Close));
                    State::LineStart
                }
                (State::Escape, _) => {
                    self.keep(b"\\");
                    match byte {
                        b'u' => self.unicode_escapes += 1,
                        _ => self.text_bytes += 1,
                    }
                    State::String
                }
                _ if self.depth == 0 => self.outside(byte, &mut emit),
                _ => self.within(byte, &mut emit),
            };
        }
    }

    fn outside(&mut self, byte: u8, emit: &mut impl FnMut(Token<'_>)) -> State {
        match (self.state, byte) {
            (_, b'\n' | b'\r') => State::LineStart,
            (State::Comment, _) | (State::LineStart, b':') => State::Comment,
            (_, b'{' | b'[') => self.within(byte, emit),
            _ => State::Between,
        }
    }

    fn within(&mut self, byte: u8, emit: &mut impl FnMut(Token<'_>)) -> State {
        match (byte, self.state) {
            (b':', State::AfterString) => emit(Token::Key(&self.kept)),
            (b',' | b'}' | b']', State::Literal) => emit(Token::Literal(&self.kept)),
            (b',' | b'}' | b']', State::AfterString) => {
                emit(Token::Text(
                    self.text_bytes.saturating_sub(self.unicode_escapes),
                ));
            }
            _ => {}
        }
        match byte {
            b'{' | b'[' => {
                self.depth = self.depth.saturating_add(1);
                let is_array = byte == b'[';
                emit(Token::Open { is_array });
            }
            b'}' | b']' => {
                self.depth -= 1;
                emit(Token::Close);
            }
            b'"' => {
                self.kept.clear();
                (self.text_bytes, self.unicode_escapes) = (0, 0);
                return State::String;
            }
            b',' | b':' => {}
            _ if byte.is_ascii_whitespace() => return self.state,
            _ => {
                if self.state != State::Literal {
                    self.kept.clear();
                }
                self.keep(&[byte]);
                return State::Literal;
            }
        }
        State::Between
    }

    fn keep(&mut self, bytes: &[u8]) {
        let room = KEPT_BYTES - self.kept.len();
        self.kept.extend(bytes.get(..room).unwrap_or(bytes));
    }
}
