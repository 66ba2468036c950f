//! The files that are shipped or shown in the manual, alone and together.

use std::fs;

use serde_json::json;

use crate::harness::markdown::{Page, files, in_repository};
use crate::harness::{Outcome, Scratch, check, edited};

/// How far `filter.yaml` indents Warmpath's configuration.
const INDENT: &str = "                ";

/// A copy of `envoy/kubernetes` to edit.
struct Manifests(Scratch);

impl Manifests {
    fn copy() -> Self {
        let scratch = Scratch::new();
        for entry in fs::read_dir(in_repository("envoy/kubernetes")).unwrap() {
            let entry = entry.unwrap();
            let name = entry.file_name().display().to_string();
            scratch.write(&name, fs::read(entry.path()).unwrap());
        }
        Self(scratch)
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path(name)).unwrap()
    }

    fn edit(self, name: &str, old: &str, new: &str) -> Self {
        self.0.write(name, edited(&self.read(name), old, new));
        self
    }

    /// Puts `document` at the end of `filter.yaml`, in place of the shipped one.
    fn configure(self, document: &str) -> Self {
        let filter = self.read("filter.yaml");
        let (_, shipped) = filter.split_once("value: |\n").unwrap();
        let lines = document.lines().map(|line| format!("{INDENT}{line}\n"));
        self.edit("filter.yaml", shipped, &String::from_iter(lines))
    }

    async fn check(&self) -> Outcome {
        self.0.run(&["check", "kustomization.yaml"]).await
    }

    async fn generate(&self) -> Outcome {
        let arguments = ["envoy-config", "--kubernetes", "filter.yaml"];
        self.0.run(&arguments).await
    }
}

#[track_caller]
fn assert_clean(checked: &Outcome) {
    assert_eq!((checked.code, &*checked.stderr), (Some(0), ""));
}

#[tokio::test]
async fn every_shipped_file_passes_without_a_warning() {
    let directories = ["envoy", "examples/configs", "examples/kubernetes"].map(in_repository);
    let mut paths = directories.map(|it| files(&it, "yaml")).concat();
    paths.push(in_repository("charts/warmpath/values.yaml"));
    let mut arguments = vec!["check"];
    arguments.extend(paths.iter().map(|path| path.to_str().unwrap()));
    let checked = Scratch::new().run(&arguments).await;
    assert_clean(&checked);
    assert_eq!(checked.stdout.matches(".yaml: ").count(), paths.len());
}

#[tokio::test]
async fn every_other_file_that_a_guide_shows_passes_without_a_warning() {
    let mut checked = 0;
    for page in files(&in_repository("docs/how-to"), "md")
        .into_iter()
        .map(Page::read)
    {
        for block in page.blocks.iter().filter(|it| it.info == "yaml no_check") {
            // One is for Prometheus, and one for a binary with a policy of its own.
            if !matches!(
                block.file_name(),
                None | Some("prometheus.yml" | "pack.yaml")
            ) {
                assert_clean(&check(&block.text).await);
                checked += 1;
            }
        }
    }
    assert!(checked >= 7, "{checked}");
}

#[tokio::test]
async fn the_pods_envoy_yaml_is_what_envoy_config_prints() {
    let manifests = Manifests::copy();
    assert!(
        manifests.generate().await.stdout == manifests.read("envoy.yaml"),
        "run the commands in CONTRIBUTING.md that write envoy/kubernetes/envoy.yaml"
    );
}

#[tokio::test]
async fn the_kubernetes_example_fits_the_manifests_as_it_is() {
    let example = fs::read_to_string(in_repository("examples/configs/kubernetes.yaml"));
    assert_clean(&Manifests::copy().configure(&example.unwrap()).check().await);
}

#[tokio::test]
async fn the_manifests_allow_the_wait_of_every_example() {
    for path in files(&in_repository("examples/configs"), "yaml") {
        let manifests = Manifests::copy().edit("deployment.yaml", "replicas: 2", "replicas: 1");
        let checked = manifests
            .configure(&fs::read_to_string(&path).unwrap())
            .check()
            .await;
        assert_eq!(checked.code, Some(0), "{path:?}: {checked:?}");
        assert!(!checked.stderr.contains("cut off"), "{path:?}: {checked:?}");
    }
}

#[tokio::test]
async fn the_manifests_allow_the_longest_wait_that_can_be_set() {
    let with = |key: &str, wait: &str| {
        let setting = match key {
            "deadline" => format!(
                "policy_classes: {}",
                json!([{"name": "a", "quantum": 1, key: wait}])
            ),
            _ => format!("{key}: {wait}"),
        };
        let lines = format!("{setting}\n{INDENT}trust_hints: true\n{INDENT}discovery:");
        Manifests::copy().edit("filter.yaml", "discovery:", &lines)
    };
    for key in ["queue_timeout", "conversation_timeout", "deadline"] {
        assert_clean(&with(key, "20m").check().await);
        let refused = with(key, "20m 1ms").check().await;
        refused.assert_stops_with(&["filter.yaml", key, "at most 20m"]);
    }
}

#[tokio::test]
async fn a_kustomization_shows_where_its_files_do_not_fit() {
    #[rustfmt::skip]
    let cases = [
        ("filter.yaml", "peers: {", "# peers: {", "Deployment warmpath: spec.replicas: several pods without `peers`"),
        ("filter.yaml", ", key: {env: PEERS_KEY}", "", "set peers.key"),
        ("filter.yaml", "access_log: true", "access_log: false", "the access log has no replicas"),
        ("envoy.yaml", "idle_timeout: 1202s", "idle_timeout: 62s", "envoy.yaml: listener warmpath: route warmpath-waiting: waiting requests are cut off after 62 s"),
        ("deployment.yaml", "Seconds: 1800", "Seconds: 30", "terminationGracePeriodSeconds: waiting requests can be cut off"),
        ("kustomization.yaml", "- service.yaml", "- .", ". is not checked"),
    ];
    for (name, old, new, warning) in cases {
        Manifests::copy()
            .edit(name, old, new)
            .check()
            .await
            .assert_warns_of(warning);
    }
    #[rustfmt::skip]
    let errors = [
        ("kustomization.yaml", "- service.yaml", "- absent.yaml", "cannot read absent.yaml"),
        ("kustomization.yaml", "drain]", "absent]", "there is no file absent"),
        ("redis.yaml", "kind: Service\n", "", "redis.yaml: document 2: kind"),
    ];
    for (name, old, new, cause) in errors {
        let checked = Manifests::copy().edit(name, old, new).check().await;
        checked.assert_stops_with(&["as a kustomization", cause]);
    }
}

#[tokio::test]
async fn envoy_config_mends_an_envoy_yaml_that_the_filter_has_outgrown() {
    let larger = format!("max_body_bytes: 64MiB\n{INDENT}discovery:");
    let manifests = Manifests::copy().edit("filter.yaml", "discovery:", &larger);
    manifests
        .check()
        .await
        .assert_warns_of("Envoy refuses bodies over");
    manifests
        .0
        .write("envoy.yaml", manifests.generate().await.stdout);
    assert_clean(&manifests.check().await);
}
