//! The error codes, from the variants of `RefusalCode` and their doc comments.

use strum::{EnumMessage, VariantArray};
use warmpath_core::model::RefusalCode;

use crate::markdown::{code, heading, sentence, table};

pub fn render() -> String {
    let mut refusals = RefusalCode::VARIANTS.to_vec();
    refusals.sort_by_key(|refusal| refusal.status());
    let rows = refusals.into_iter().map(|refusal| {
        let name: &str = refusal.into();
        let meaning = sentence(name, refusal.get_documentation().unwrap_or_default());
        [refusal.status().to_string(), code(name), meaning]
    });
    heading(2, "All codes") + &table(["Status", "Code", "Meaning"], rows)
}
