//! llama.cpp's `/slots`, which shows its load when it runs without `--metrics`.

use serde_json::Value;

use super::Metrics;

pub fn parse(text: &str) -> Option<Metrics> {
    let slots: Vec<Value> = serde_json::from_str(text).ok()?;
    let busy = slots.iter().filter(|slot| slot["is_processing"] == true);
    // `next_token` is a list of one in newer releases.
    let figures = [
        "/id_task",
        "/n_prompt_tokens_processed",
        "/next_token/n_decoded",
        "/next_token/0/n_decoded",
    ];
    let progress = |slot: &Value| -> f64 {
        let values = figures.iter().filter_map(|at| slot.pointer(at)?.as_f64());
        values.sum()
    };
    Some(Metrics {
        running: busy.count() as u64,
        pulse: Some(slots.iter().map(progress).sum()),
        ..Metrics::default()
    })
}
