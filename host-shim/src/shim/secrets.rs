//! Reports a secret that cannot be read, such as a file that is emptied while the shim runs.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::block_in_place;
use warmpath_control::problems::Part;

use super::shared::Shared;

const INTERVAL: Duration = Duration::from_secs(1);

pub async fn watch(shared: Arc<Shared>) {
    loop {
        let config = shared.lock().config().cloned();
        let failure = config
            .and_then(|config| block_in_place(|| crate::preflight::check_secrets(&config)).err());
        let problem = failure.map(|error| format!("{error:#}"));
        shared.lock().problems.set(Part::Secrets, problem);
        tokio::time::sleep(INTERVAL).await;
    }
}
