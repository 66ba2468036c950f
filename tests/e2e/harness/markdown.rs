//! As much Markdown as the tests of the manual need.

use std::fs;
use std::path::{Path, PathBuf};

pub struct Page {
    pub path: PathBuf,
    /// Every line outside the code blocks.
    pub prose: Vec<String>,
    pub blocks: Vec<Block>,
}

/// A fenced code block.
pub struct Block {
    /// The heading that it stands under.
    pub heading: String,
    /// What follows its opening fence, such as `sh` or `sh no_run`.
    pub info: String,
    pub text: String,
}

/// The absolute path of a file in the repository.
pub fn in_repository(path: &str) -> PathBuf {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    root.join(path)
}

/// The files with `extension` in a directory and below it, leaving out build output.
pub fn files(directory: &Path, extension: &str) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in fs::read_dir(directory).unwrap().map(Result::unwrap) {
        let (path, name) = (entry.path(), entry.file_name().display().to_string());
        if name.starts_with('.') || name == "target" || name == "node_modules" {
            continue;
        }
        if entry.file_type().unwrap().is_dir() {
            found.extend(files(&path, extension));
        } else if path.extension().is_some_and(|own| own == extension) {
            found.push(path);
        }
    }
    found
}

fn heading(line: &str) -> Option<&str> {
    let text = line.strip_prefix('#')?.trim_start_matches('#');
    text.strip_prefix(' ')
}

impl Page {
    pub fn read(path: PathBuf) -> Self {
        let text = fs::read_to_string(&path).unwrap();
        let (mut prose, mut blocks, mut section) = (Vec::new(), Vec::new(), "");
        let mut lines = text.lines();
        while let Some(line) = lines.next() {
            if let Some(info) = line.strip_prefix("```") {
                let code = lines.by_ref().take_while(|line| *line != "```");
                blocks.push(Block {
                    heading: section.into(),
                    info: info.into(),
                    text: code.flat_map(|line| [line, "\n"]).collect(),
                });
            } else {
                section = heading(line).unwrap_or(section);
                prose.push(line.into());
            }
        }
        Self {
            path,
            prose,
            blocks,
        }
    }

    /// The targets of its links, other than those to the web.
    pub fn links(&self) -> impl Iterator<Item = &str> {
        let starts = self.prose.iter().flat_map(|line| line.split("](").skip(1));
        let targets = starts.filter_map(|rest| Some(rest.split_once(')')?.0));
        targets.filter(|target| !target.contains("://"))
    }

    /// The anchors that GitHub gives its headings.
    pub fn anchors(&self) -> impl Iterator<Item = String> {
        let is_kept = |letter: &char| letter.is_alphanumeric() || "-_".contains(*letter);
        let headings = self.prose.iter().filter_map(|line| heading(line));
        headings.map(move |text| {
            let text = text.to_lowercase().replace(' ', "-");
            text.chars().filter(is_kept).collect()
        })
    }
}

impl Block {
    /// The name in a YAML block's first line, as in `# warmpath.yaml`.
    pub fn file_name(&self) -> Option<&str> {
        let name = self.text.lines().next()?.strip_prefix("# ")?;
        (self.info.starts_with("yaml") && !name.contains(' ')).then_some(name)
    }
}
