//! `warmpath explain --request`

use anyhow::{Result, ensure};
use http::Method;
use warmpath_control::story::Story;

use super::admin_client::AdminClient;
use super::terminal::{self, Page};

/// Only an id that a client chooses can stand for several requests.
const MAX_STORIES: &str = "10";

pub async fn run(id: &str, json: bool, admin: &AdminClient) -> Result<()> {
    let request = admin.request(Method::GET, "/v1/requests")?;
    let answer = admin
        .call(request.query(&[("id", id), ("limit", MAX_STORIES)]))
        .await?;
    let stories: Vec<Story> =
        serde_json::from_value(answer.clone()).map_err(|_| admin.no_shim())?;
    ensure!(
        !stories.is_empty(),
        "this proxy knows no request {id:?}; another proxy may have had it, or it has been forgotten: a shim keeps the last 50,000, and 10,000 each of the slow, the failed and the refused"
    );
    if json {
        return terminal::print_json(&answer);
    }
    let mut page = Page::default();
    for (index, story) in stories.iter().enumerate() {
        if index > 0 {
            page.line("");
        }
        describe(story, &mut page);
    }
    page.print()
}

fn describe(story: &Story, page: &mut Page) {
    let facts = [
        ("model", &story.model),
        ("tenant", &story.tenant),
        ("pool", &story.pool),
        ("class", &story.policy_class),
    ];
    let facts = facts.into_iter();
    let facts = facts.filter_map(|(name, value)| Some(format!(", {name} {}", value.as_ref()?)));
    let arrived = std::time::UNIX_EPOCH + std::time::Duration::from_secs_f64(story.at);
    page.line(format!(
        "{} at {}: {}{}",
        story.id,
        humantime::format_rfc3339_millis(arrived),
        story.path,
        String::from_iter(facts)
    ));
    page.line(&story.summary);
    page.line("");
    for event in &story.events {
        let time = terminal::seconds(event.seconds);
        page.line(format!("{time:>9}  {}", event.text));
    }
}
