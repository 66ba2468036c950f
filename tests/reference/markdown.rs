//! Pieces of Markdown. Each block starts with a blank line, so blocks can be concatenated.

use std::fmt::Display;

pub fn heading(level: usize, title: &str) -> String {
    format!("\n{} {title}\n", "#".repeat(level))
}

pub fn paragraph(text: &str) -> String {
    format!("\n{text}\n")
}

/// A table, or nothing if there are no rows. Columns that are empty in every row are left out.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let rows = Vec::from_iter(rows);
    if rows.is_empty() {
        return String::new();
    }
    let columns =
        Vec::from_iter((0..N).filter(|column| rows.iter().any(|row| !row[*column].is_empty())));
    let line = |cells: [&str; N]| {
        let cells = columns
            .iter()
            .map(|column| cells[*column].replace('|', "\\|"));
        format!("| {} |\n", Vec::from_iter(cells).join(" | "))
    };
    let body = rows
        .iter()
        .map(|row| line(row.each_ref().map(String::as_str)));
    format!(
        "\n{}{}{}",
        line(header),
        line(["---"; N]),
        String::from_iter(body)
    )
}

pub fn code(text: impl Display) -> String {
    format!("`{text}`")
}

pub fn code_list(items: impl IntoIterator<Item = impl Display>) -> String {
    Vec::from_iter(items.into_iter().map(code)).join(", ")
}

/// The documentation of `subject` as one line that ends with a full stop. It must not be empty.
pub fn sentence(subject: &str, text: &str) -> String {
    let line = Vec::from_iter(text.split_whitespace()).join(" ");
    assert!(!line.is_empty(), "{subject} has no documentation");
    format!("{}.", line.trim_end_matches('.'))
}
