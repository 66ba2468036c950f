//! A file of targets.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};

use super::{Report, Update};
use crate::system::files::{Watch, read_document};

const INTERVAL: Duration = Duration::from_millis(20);

pub async fn follow(path: &Path, report: Report<'_>) -> Result<()> {
    let mut watch = Watch::new(vec![path.into()]);
    loop {
        if let Some(document) = watch.look(|| read_document(path))? {
            apply(document, report);
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

fn apply(document: Result<Value>, report: Report<'_>) {
    report(Update::Trouble(
        document.as_ref().err().map(|error| format!("{error:#}")),
    ));
    let Ok(mut targets) = document else { return };
    let settings = targets
        .as_object_mut()
        .and_then(|keys| keys.remove("config"));
    // A file with no targets is malformed, and says nothing of the settings either.
    if settings.is_some() || !targets.is_object() || !targets["replicas"].is_null() {
        report(Update::Settings(
            settings
                .filter(|settings| !settings.is_null())
                .unwrap_or(json!({})),
        ));
    }
    report(Update::Targets(targets));
}
