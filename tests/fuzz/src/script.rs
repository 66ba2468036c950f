//! A fuzzer's input, read as steps and their arguments.

/// The unread part of a script. Reading past its end gives zeros.
pub struct Script<'a>(pub &'a [u8]);

impl<'a> Script<'a> {
    /// The letter of the next step.
    pub fn step(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    /// A one-byte argument.
    pub fn byte(&mut self) -> u8 {
        self.step().unwrap_or(0)
    }

    /// A length, and that many bytes.
    pub fn bytes(&mut self) -> &'a [u8] {
        let length = usize::from(self.byte()).min(self.0.len());
        self.0.split_off(..length).unwrap_or_default()
    }

    /// The option that an argument picks.
    pub fn pick<T>(&mut self, options: impl IntoIterator<Item = T>) -> Option<T> {
        let options = Vec::from_iter(options);
        let index = usize::from(self.byte()) % options.len().max(1);
        options.into_iter().nth(index)
    }
}
