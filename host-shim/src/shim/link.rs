//! The shim's end of each filter's gRPC stream.

use std::sync::Arc;

use axum::Router;
use futures::{Stream, StreamExt};
use tokio::time::{Instant, sleep_until, timeout};
use tonic::Status;
use warmpath_control::{StreamId, read_hello};
use warmpath_core::model::messages::{
    METHOD, SERVICE, SILENCE, ToFilter, ToFilterKind, ToShim, ToShimKind,
};

use super::grpc::{self, Outbox};
use super::shared::{Mailbox, Shared};

pub fn routes(shared: &Arc<Shared>) -> Router {
    grpc::route(&format!("/{SERVICE}/{METHOD}"), shared, serve)
}

pub async fn serve(
    shared: Arc<Shared>,
    mut inbox: impl Stream<Item = Result<ToShim, Status>> + Unpin,
    outbox: Outbox<ToFilter>,
) {
    let first = timeout(SILENCE, inbox.next()).await;
    let Ok(Some(Ok(ToShim {
        kind: Some(ToShimKind::Hello(hello)),
    }))) = first
    else {
        return;
    };
    let config = read_hello(&hello);
    let rejection = config.as_ref().err().map(|mismatch| mismatch.cause.clone());
    let (stream, mut mailbox) = shared.connect(move |control, now| match config {
        Ok(config) => control.connect(&hello, config, now),
        Err(mismatch) => control.reject(&hello, mismatch, now),
    });
    if let Some(cause) = rejection {
        reject(cause, &mut mailbox, &outbox).await;
    } else {
        exchange(&shared, stream, &mut inbox, &mut mailbox, &outbox).await;
    }
    shared.disconnect(stream);
}

/// A rejected filter calls again at once, so it is kept for a while, and told its replicas meanwhile.
async fn reject(cause: String, mailbox: &mut Mailbox, outbox: &Outbox<ToFilter>) {
    let forward = async {
        while let Some(message) = mailbox.recv().await {
            send(outbox, message).await;
        }
    };
    let _ = timeout(SILENCE / 2, forward).await;
    let _ = timeout(
        SILENCE,
        outbox.send(Err(Status::failed_precondition(cause))),
    )
    .await;
}

/// Runs until the filter leaves or falls silent.
async fn exchange(
    shared: &Shared,
    stream: StreamId,
    inbox: &mut (impl Stream<Item = Result<ToShim, Status>> + Unpin),
    mailbox: &mut Mailbox,
    outbox: &Outbox<ToFilter>,
) -> Option<()> {
    let mut heard_at = Instant::now();
    loop {
        tokio::select! {
            // After a stall of its own, the shim must read before it judges the filter's silence.
            biased;
            message = inbox.next() => {
                heard_at = Instant::now();
                if let Some(ToShimKind::Report(report)) = message?.ok()?.kind {
                    shared.update(|control, now| control.report(stream, report, now));
                }
            }
            Some(message) = mailbox.recv() => send(outbox, message).await?,
            () = sleep_until(heard_at + 2 * SILENCE) => return None,
        }
        // A filter that reports without pause must still get its messages.
        for message in Vec::from_iter(std::iter::from_fn(|| mailbox.try_recv().ok())) {
            send(outbox, message).await?;
        }
    }
}

async fn send(outbox: &Outbox<ToFilter>, message: ToFilterKind) -> Option<()> {
    let kind = Some(message);
    timeout(SILENCE, outbox.send(Ok(ToFilter { kind })))
        .await
        .ok()?
        .ok()
}
