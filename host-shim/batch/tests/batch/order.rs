//! The order in which lines are sent.

use crate::rig::{Site, line};

const DOCUMENTS: usize = 24;
const QUESTIONS: usize = 5;
/// The rig's replicas.
const WAVE: usize = 4;

#[tokio::test(start_paused = true)]
async fn each_document_is_opened_early_by_one_line_and_then_finished() {
    let instructions = "Answer from the text alone. ".repeat(60);
    let document = |index: usize| format!("<{index}>").repeat(700);
    // As far from sorted as can be.
    let file = String::from_iter((0..DOCUMENTS * QUESTIONS).map(|index| {
        let prompt = format!(
            "{instructions}{} Question {index}",
            document(index % DOCUMENTS)
        );
        line(&index.to_string(), &prompt)
    }));
    let site = Site::with(16, u64::MAX);
    let client = site.client("alice");
    client.ended(&client.submit(file).await).await;

    let number = |prompt: &String| prompt.rsplit(' ').next().unwrap().parse::<usize>().unwrap();
    let sent = Vec::from_iter(site.proxy.prompts().iter().map(|it| number(it) % DOCUMENTS));
    assert_eq!(sent.len(), DOCUMENTS * QUESTIONS);
    let places = |document| Vec::from_iter((0..sent.len()).filter(|at| sent[*at] == document));
    let places = Vec::from_iter((0..DOCUMENTS).map(places));
    for own in &places {
        assert!(own[1] - own[0] >= WAVE, "{sent:?}");
        let is_open = |other: &&Vec<usize>| (other[0]..=other[QUESTIONS - 1]).contains(&own[0]);
        assert!(
            places.iter().filter(is_open).count() <= 2 * WAVE,
            "{sent:?}"
        );
    }
}
