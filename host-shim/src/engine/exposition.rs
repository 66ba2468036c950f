//! Parses samples in Prometheus's text format and in OpenMetrics, for engines' metrics and for
//! gates.
//!
//! The crates for this reject valid pages: blanks between tokens, a comma after the last label,
//! timestamps or quoted names. They also parse the whole page. An engine's page has about 100 KB,
//! of which a few lines are wanted, and it is read for every replica at every poll.

use anyhow::{Context, Result};

/// One line of a page.
#[derive(Debug, PartialEq)]
pub struct Sample {
    pub name: String,
    labels: Vec<(String, String)>,
    pub value: f64,
}

/// The samples whose name `is_wanted`. Other lines are not checked.
pub fn samples(
    page: &str,
    is_wanted: impl Fn(&str) -> bool,
) -> impl Iterator<Item = Result<Sample>> {
    let lines = page.trim_start_matches('\u{feff}').lines().map(str::trim);
    lines.filter_map(move |line| {
        // A quoted name stands among the labels.
        if line.starts_with('{') {
            let sample = Sample::parse(line)?;
            return is_wanted(&sample.name).then_some(Ok(sample));
        }
        let name = Cursor(line).word();
        (!name.is_empty() && is_wanted(name))
            .then(|| Sample::parse(line).with_context(|| format!("a line of {name} is malformed")))
    })
}

impl Sample {
    pub fn label(&self, name: &str) -> Option<&str> {
        let (_, value) = self.labels.iter().find(|(key, _)| key == name)?;
        Some(value)
    }

    /// A timestamp or an exemplar after the value is ignored.
    fn parse(line: &str) -> Option<Self> {
        let mut rest = Cursor(line);
        let mut name = rest.word().to_owned();
        let mut labels = Vec::new();
        if rest.eat('{') {
            while !rest.eat('}') {
                let key = rest.name()?;
                if rest.eat('=') {
                    labels.push((key, rest.quoted()?));
                } else if name.is_empty() {
                    name = key;
                } else {
                    return None;
                }
                if !rest.eat(',') && !rest.0.starts_with('}') {
                    return None;
                }
            }
        }
        Some(Self {
            name,
            labels,
            value: rest.word().parse().ok()?,
        })
    }
}

/// The unparsed rest of a line. Each method skips the blanks before its token.
struct Cursor<'a>(&'a str);

impl<'a> Cursor<'a> {
    fn eat(&mut self, mark: char) -> bool {
        self.0 = self.0.trim_start();
        let rest = self.0.strip_prefix(mark);
        self.0 = rest.unwrap_or(self.0);
        rest.is_some()
    }

    fn word(&mut self) -> &'a str {
        let text = self.0.trim_start();
        let end = text.find([' ', '\t', '{', '}', ',', '=', '"', '#']);
        let word;
        (word, self.0) = text.split_at(end.unwrap_or(text.len()));
        word
    }

    fn name(&mut self) -> Option<String> {
        match self.word() {
            "" => self.quoted(),
            word => Some(word.into()),
        }
    }

    fn quoted(&mut self) -> Option<String> {
        self.eat('"').then_some(())?;
        let (mut rest, mut text) = (self.0.chars(), String::new());
        loop {
            match rest.next()? {
                '"' => break,
                '\\' => match rest.next()? {
                    'n' => text.push('\n'),
                    plain @ ('\\' | '"') => text.push(plain),
                    other => text.extend(['\\', other]),
                },
                plain => text.push(plain),
            }
        }
        self.0 = rest.as_str();
        Some(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(page: &str) -> Result<Vec<Sample>> {
        samples(page, |name| name == "m").collect()
    }

    #[test]
    fn every_spelling_of_a_line_is_the_same_sample() {
        let plain = read(r#"m{a="1",b="2"} 1"#).unwrap();
        assert_eq!((plain[0].label("b"), plain[0].value), (Some("2"), 1.0));
        for line in [
            r#"m{a="1", b="2"} 1"#,
            r#"m{a="1",b="2",} 1"#,
            r#"m{a="1",b="2"}1"#,
            " \tm { a = \"1\" ,\tb =\"2\" , }\t 1 \r\n",
            r#"m{a="1",b="2"} +1.0e0 -1700000000000"#,
            r#"m{a="1",b="2"} 1 1700000000.5 # {trace="t"} 9"#,
            r#"m{"a"="1","b"="2"} 1"#,
            r#"{"m", a="1", b="2"} 1"#,
            "\u{feff}# TYPE m gauge\n\nm_total 5\nother{ 3\n{\"n\"} 4\nm{a=\"1\",b=\"2\"} 1\n# EOF",
        ] {
            assert_eq!(read(line).unwrap(), plain, "{line}");
        }
    }

    #[test]
    fn a_labels_value_may_hold_any_text() {
        let sample = read(r#"m{a="} 2, \"é\"\n\\",b="",c="C:\d"} -Inf"#).unwrap();
        let labels = ["a", "b", "c", "d"].map(|name| sample[0].label(name));
        assert_eq!(
            labels,
            [Some("} 2, \"é\"\n\\"), Some(""), Some(r"C:\d"), None]
        );
        assert_eq!(sample[0].value, f64::NEG_INFINITY);
    }

    #[test]
    fn a_malformed_line_is_an_error() {
        for line in [
            "m",
            "m much",
            "m{a} 1",
            "m{,} 1",
            "m{a=1} 1",
            r#"m{a="1"#,
            r#"m{a="1" b="2"} 1"#,
        ] {
            assert!(read(line).is_err(), "{line}");
        }
    }
}
