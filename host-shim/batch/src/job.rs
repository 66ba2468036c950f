//! Runs one job from wherever it stands to its end. A first run and a run after a crash are the same.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Uri};
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout_at};

use crate::catalog::Catalog;
use crate::delivery::{deliver, marked_headers};
use crate::host::Progress;
use crate::input::{Input, Line, Request};
use crate::order;
use crate::records::{Batch, Errors, File, FileStatus, InputError, Job, Name, Sender, Status};
use crate::results::{EXPIRED, LineResult, ResultFile, Results};
use crate::store::{Error, Lease, Result};
use crate::window::{Load, Share, Window};

/// How often progress is stored, and a cancellation or the deadline is noticed.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The pause after each line while the window fills. Without it, lines would reach the proxy in
/// no order.
const RAMP_PAUSE: Duration = Duration::from_millis(1);
/// The most lines that are sent, or given up, between two writes.
const LINES_PER_STEP: usize = 256;
/// The fewest groups in a wave, for a fleet that is still scaling up.
const MIN_WAVE: usize = 4;
/// A job is stored just before its batch. One that still has none by then was left by a crash.
const MAX_CREATION_TIME: Duration = Duration::from_secs(60);

/// What the jobs share.
pub struct Shared {
    pub catalog: Arc<Catalog>,
    pub window: Arc<Window>,
    /// Held while an input file is read, which is when a job needs the most memory.
    pub reading: Mutex<()>,
}

/// Why the lines that have no result get none from an engine: an error's code and message.
type Stop = (&'static str, &'static str);
const CANCELLED: Stop = (
    "batch_cancelled",
    "The batch was cancelled before this request had ended.",
);
const TOO_LATE: Stop = (EXPIRED, "The batch expired before this request had ended.");

pub async fn run(shared: &Shared, name: &Name, lease: &Lease) -> Result<()> {
    let catalog = &shared.catalog;
    let Some(job) = catalog.get::<Job>(name).await? else {
        return Ok(());
    };
    match catalog.get::<Batch>(name).await? {
        None if name.age(catalog.host.now()) < MAX_CREATION_TIME => return Ok(()),
        Some(batch) if !batch.has_ended() => {
            if let Some(run) = Run::start(shared, name, lease, &job, batch).await? {
                run.complete().await?;
            }
        }
        _ => {}
    }
    catalog.remove_job(name).await
}

struct Run<'a> {
    catalog: &'a Arc<Catalog>,
    name: &'a Name,
    lease: &'a Lease,
    job: &'a Job,
    batch: Batch,
    share: Share<'a>,
    destination: Arc<(Uri, HeaderMap)>,
    /// All lines, in the order of sending.
    lines: Vec<Line>,
    results: Results,
}

impl<'a> Run<'a> {
    /// Validates the input. `None` if the batch has ended.
    async fn start(
        shared: &'a Shared,
        name: &'a Name,
        lease: &'a Lease,
        job: &'a Job,
        batch: Batch,
    ) -> Result<Option<Self>> {
        let (catalog, host) = (&shared.catalog, &*shared.catalog.host);
        let sender = Sender::decrypt(host, name, &job.sender);
        let (Some(sender), Ok(path)) = (sender, Uri::try_from(&batch.endpoint)) else {
            let error = InputError::new("job_damaged", None, "The stored job cannot be read.");
            return fail(catalog, name, vec![error]).await.map(|()| None);
        };
        let reading = shared.reading.lock().await;
        let file = name.sibling(&job.input_file_id);
        let input = Input::read(&*catalog.store, &file, job.input_bytes, &batch.endpoint).await?;
        if !input.errors.is_empty() {
            return fail(catalog, name, input.errors).await.map(|()| None);
        }
        let lines = order::by_prefix(input.lines, host.replicas().max(MIN_WAVE));
        let results = Results::recover(catalog, name, job).await?;
        drop(reading);

        let begin = |batch: &mut Batch| {
            if batch.status == Status::Validating {
                batch.enter(Status::InProgress, catalog.now());
                batch.model = input.model.clone();
                batch.request_counts.total = lines.len();
            }
        };
        let batch = catalog.retry(|| catalog.update(name, &begin)).await?;
        Ok(batch.filter(|it| !it.has_ended()).map(|batch| Self {
            catalog,
            name,
            lease,
            job,
            share: shared.window.join(batch.expires_at, name.id()),
            destination: Arc::new((path, marked_headers(host, sender, batch.expires_at))),
            batch,
            lines,
            results,
        }))
    }

    async fn complete(mut self) -> Result<()> {
        if let Some(stop) = self.send_all().await? {
            self.give_up(stop).await?;
        }
        let output = self.publish(&self.results.output, "output").await?;
        let errors = self.publish(&self.results.errors, "error").await?;
        let end = |batch: &mut Batch| {
            self.copy_totals(batch);
            (batch.output_file_id, batch.error_file_id) = (output.clone(), errors.clone());
            let status = match batch.status {
                Status::Cancelling => Status::Cancelled,
                _ if self.results.totals.has_expired => Status::Expired,
                _ => Status::Completed,
            };
            batch.enter(status, self.catalog.now());
        };
        let update = || self.catalog.update(self.name, &end);
        self.catalog.retry(update).await.map(drop)
    }

    fn unanswered(&self) -> VecDeque<Line> {
        let answered = &self.results.totals.lines;
        let lines = self.lines.iter().copied();
        lines.filter(|it| !answered.contains(&it.number)).collect()
    }

    /// Keeps the job's share of lines open until all have a result, or the job must stop. Stopping
    /// closes their connections, which frees the engines.
    async fn send_all(&mut self) -> Result<Option<Stop>> {
        let mut unsent = self.unanswered();
        let (mut open, mut load, mut peak) = (JoinSet::new(), Load::default(), 0);
        let mut next_check = Instant::now();
        while !unsent.is_empty() || !open.is_empty() {
            if Instant::now() >= next_check {
                if let Some(stop) = self.check().await {
                    return Ok(Some(stop));
                }
                next_check = Instant::now() + CHECK_INTERVAL;
            }
            let (limit, mut sent) = (self.share.limit(), 0);
            while sent < LINES_PER_STEP
                && load.is_below(limit)
                && let Some(line) = unsent.pop_front()
            {
                let (result, body) = self.read(line).await?;
                let (catalog, destination) = (self.catalog.clone(), self.destination.clone());
                open.spawn(async move {
                    let outcome = deliver(&catalog, &destination.0, &destination.1, body).await;
                    (line.length, result.with_outcome(outcome))
                });
                load.add(line.length);
                sent += 1;
                if load.requests > peak {
                    peak = load.requests;
                    sleep(RAMP_PAUSE).await;
                }
            }

            let first = match sent {
                LINES_PER_STEP => None,
                _ => timeout_at(next_check, open.join_next())
                    .await
                    .ok()
                    .flatten(),
            };
            let mut results = Vec::new();
            for ended in first
                .into_iter()
                .chain(std::iter::from_fn(|| open.try_join_next()))
            {
                let (bytes, result) = ended.map_err(|error| Error::Invalid(error.to_string()))?;
                load.remove(bytes);
                results.push(result);
            }
            self.results
                .append(self.catalog, self.lease, results)
                .await?;
        }
        Ok(None)
    }

    /// Stores the progress, and says whether the job must stop.
    async fn check(&self) -> Option<Stop> {
        let counts = &self.results.totals.counts;
        let shown = Progress {
            model: self.batch.model.clone(),
            total: self.lines.len(),
            completed: counts.completed,
            failed: counts.failed,
            expires_at: self.batch.expires_at,
        };
        self.catalog.host.set_progress(self.name.id(), Some(shown));
        let progress = |batch: &mut Batch| self.copy_totals(batch);
        match self.catalog.update(self.name, progress).await {
            Ok(Some(batch)) if batch.status == Status::InProgress => {}
            Ok(_) => return Some(CANCELLED),
            Err(error) => self.catalog.report(error),
        }
        (self.catalog.now() >= self.batch.expires_at).then_some(TOO_LATE)
    }

    fn copy_totals(&self, batch: &mut Batch) {
        let totals = &self.results.totals;
        batch.request_counts.completed = totals.counts.completed;
        batch.request_counts.failed = totals.counts.failed;
        batch.usage = totals.usage;
    }

    /// A line's blank result, and the body of its request.
    async fn read(&self, line: Line) -> Result<(LineResult, Bytes)> {
        let (store, file) = (
            &self.catalog.store,
            self.name.sibling(&self.job.input_file_id),
        );
        let read = || store.read(file.as_str(), line.offset, line.length);
        let text = self.catalog.retry(read).await?;
        let request = Request::parse(&text, &self.batch.endpoint)
            .map_err(|_| Error::Invalid(format!("{} has changed", file.as_str())))?;
        let body = text.slice_ref(request.body.as_bytes());
        Ok((
            LineResult::new(self.name, line.number, request.custom_id),
            body,
        ))
    }

    async fn give_up(&mut self, (code, message): Stop) -> Result<()> {
        for lines in Vec::from(self.unanswered()).chunks(LINES_PER_STEP) {
            let mut results = Vec::new();
            for line in lines {
                results.push(self.read(*line).await?.0.with_error(code, message));
            }
            self.results
                .append(self.catalog, self.lease, results)
                .await?;
        }
        Ok(())
    }

    /// Lists a file of results, unless it is empty. Returns its id.
    async fn publish(&self, results: &ResultFile, kind: &str) -> Result<Option<String>> {
        if results.bytes == 0 {
            return Ok(None);
        }
        let now = self.catalog.now();
        let file = File {
            id: results.name.id().into(),
            bytes: results.bytes,
            created_at: now,
            expires_at: now + self.job.output_lifetime,
            filename: format!("{}_{kind}.jsonl", self.name.id()),
            purpose: "batch_output".into(),
            status: FileStatus::Processed,
        };
        let insert = || self.catalog.insert(&results.name, &file);
        self.catalog.retry(insert).await?;
        Ok(Some(file.id))
    }
}

impl Drop for Run<'_> {
    fn drop(&mut self) {
        self.catalog.host.set_progress(self.name.id(), None);
    }
}

async fn fail(catalog: &Catalog, name: &Name, errors: Vec<InputError>) -> Result<()> {
    let change = |batch: &mut Batch| {
        batch.errors = Some(Errors {
            data: errors.clone(),
        });
        batch.enter(Status::Failed, catalog.now());
    };
    catalog.update(name, change).await.map(drop)
}
