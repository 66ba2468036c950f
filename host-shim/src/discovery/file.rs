//! Follows a file that lists replicas, and may hold settings under `config`.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};
use warmpath_control::discovery::Update;

use crate::system::files::{Watch, read_document};

const INTERVAL: Duration = Duration::from_millis(20);

pub async fn follow(path: &Path, report: impl Fn(Update)) -> Result<()> {
    let mut watch = Watch::new(vec![path.into()]);
    loop {
        match watch.read_if_changed(|| read_document(path))? {
            Some(Ok(document)) => apply(document, &report),
            Some(Err(error)) => report(Update::Trouble(Some(format!("{error:#}")))),
            None => {}
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

fn apply(mut targets: Value, report: impl Fn(Update)) {
    report(Update::Trouble(None));
    let settings = targets.as_object_mut().and_then(|it| it.remove("config"));
    // A map with neither key is malformed, so it must not reset the settings.
    if settings.is_some() || !targets.is_object() || !targets["replicas"].is_null() {
        let settings = settings.filter(|settings| !settings.is_null());
        report(Update::Settings(settings.unwrap_or(json!({}))));
    }
    report(Update::Targets(targets));
}
