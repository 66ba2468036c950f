//! `warmpath check`, which reads files and contacts nothing.

mod helm;
mod kind;
mod kustomization;
mod objects;
mod pods;
mod recipe;
mod report;
mod settings;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use warmpath_core::config::Config;

use self::kind::Kind;
use self::report::Report;
use super::terminal;
use crate::envoy::{self, Filter};
use crate::system::files::read_documents;

#[derive(clap::Args)]
pub struct Args {
    /// The files, in YAML or JSON, of up to 4 MiB each. Each is checked on its own.
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// What the files are. By default, each file's keys decide.
    #[arg(long, value_name = "KIND")]
    kind: Option<Kind>,
}

pub fn run(args: &Args) -> Result<()> {
    if let [path] = &args.files[..] {
        return check_file(path, args.kind);
    }
    let errors = args
        .files
        .iter()
        .filter_map(|path| check_file(path, args.kind).err());
    let failed = errors
        .inspect(|error| eprintln!("error: {error:#}"))
        .count();
    ensure!(failed == 0, "{failed} of {} files failed", args.files.len());
    Ok(())
}

fn check_file(path: &Path, kind: Option<Kind>) -> Result<()> {
    let (documents, name) = (read_documents(path)?, path.display());
    let kind = kind.map_or_else(|| Kind::of(&documents), Ok);
    let kind = kind.with_context(|| name.to_string())?;
    let beside = path.parent().unwrap_or(path);
    let report =
        check(kind, documents, beside).with_context(|| format!("{name}, read as {kind}"))?;
    for warning in &report.warnings {
        eprintln!("warning: {name}: {warning}");
    }
    terminal::print(format!("{name}: {kind}\n{}\n", report.lines.join("\n")).as_bytes())
}

fn check(kind: Kind, mut documents: Vec<Value>, beside: &Path) -> Result<Report> {
    let mut report = Report::default();
    match (kind, &mut documents[..]) {
        (Kind::Kubernetes, _) => {
            let objects = objects::read(documents)?;
            objects::describe(&objects, &mut report);
            if let Some(config) = recipe::check(&objects, &mut report)? {
                pods::check(&objects, &config, &mut report)?;
            }
        }
        (Kind::Configuration, [file]) => report.describe(&Config::from_document(file)?),
        (Kind::Settings, [file]) => settings::check_without_replicas(file, &mut report)?,
        (Kind::Policy, [file]) => settings::check_policy(file, &mut report)?,
        (Kind::Targets, [file]) => settings::check_targets(file, &mut report)?,
        (Kind::Alias, [file]) => settings::check_alias(file, &mut report)?,
        (Kind::Envoy, [file]) => {
            envoy::inline(file, beside)?;
            let (config, warnings) = envoy::lint(file)?;
            report.warnings = warnings;
            report.describe(&config);
        }
        (Kind::PickerGateway, [file]) => {
            report.warnings = envoy::lint_picker_gateway(file)?;
            report.valid("the settings that the picker needs");
        }
        (Kind::Filter, [file]) => {
            let filter = Filter::read_watched(file)?;
            report.warnings.extend(filter.warning());
            report.describe(&filter.config);
        }
        (Kind::Kustomization, [file]) => kustomization::check(file, beside, &mut report)?,
        (Kind::Helm, [file]) => helm::check(file, &mut report)?,
        (Kind::Profile, [file]) => {
            let settings = super::profile::read(file)?.len();
            report.valid(report::counted(settings, "setting", "settings"));
        }
        (_, several) => bail!(
            "it has {} YAML documents; keep one, without `---` inside it",
            several.len()
        ),
    }
    Ok(report)
}
