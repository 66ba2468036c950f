//! Reading a policy file, and finding a request's class in it.

use std::time::Duration;

use warmpath_core::config::classes::{Class, Classes, MAX_CLASSES, MAX_MODEL_PROFILES};
use warmpath_core::model::ClassId;
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::rig::{FILE, file, parse};

fn class(model: Option<&str>, hint: Option<&str>, uncached: u32) -> Class {
    let classes: Classes = parse(FILE).unwrap();
    classes
        .class(classes.classify(model, hint, uncached))
        .unwrap()
        .clone()
}

#[track_caller]
fn assert_rejected(file: &str, expected: &str) {
    let error = parse::<Classes>(file).unwrap_err();
    assert!(error.contains(expected) && !error.contains('\n'), "{error}");
}

#[test]
fn example_1_uncached_tokens_pick_the_bucket() {
    assert_eq!(class(None, None, 1999).name, "chat-warm");
    assert_eq!(class(None, None, 2000).name, "chat-cold");
}

#[test]
fn example_2_a_hint_names_an_explicit_class_of_the_models_profile() {
    assert_eq!(class(Some("other"), Some("probe"), 2000).name, "probe");
    for hint in ["Probe", "chat-warm", "chat", ""] {
        assert_eq!(class(None, Some(hint), 2000).name, "chat-cold");
    }
    let tiny = class(Some("tiny"), Some("probe"), 2000);
    assert_eq!(tiny.name, "tiny-all");
    assert!(!tiny.has_threshold() && !tiny.late_binding && !tiny.is_busy(u64::MAX, None));
}

#[test]
fn a_hint_may_name_a_family() {
    let classes: Classes = parse(&file(&["quantum: 1"; 2])).unwrap();
    assert_eq!(classes.classify(None, Some("f1"), 0).class, 1);
}

#[test]
fn example_3_each_mistake_is_named() {
    let (cold, probe) = (
        FILE.find("  - {name: chat-cold"),
        FILE.find("  - {name: probe"),
    );
    let cold = &FILE[cold.unwrap()..probe.unwrap()];
    for (before, after, expected) in [
        (cold, "", r#"no class for bucket "cold"; add one"#),
        ("name: probe", "name: chat", "[2].name: \"chat\" also names"),
        ("quantum: 1000", "quantum: 0", "[1]: quantum: must be 1"),
        ("0, bucket: warm", "1, bucket: warm", "the first must be 0"),
        ("wspt", "lcfs", "[0].queue_policy: unknown variant `lcfs`"),
        ("probe,", "probe, cache_bucket: warm,", "both or neither"),
    ] {
        assert_rejected(&FILE.replace(before, after), expected);
    }
}

#[test]
fn the_other_rules_are_checked() {
    for (before, after, expected) in [
        ("name: probe", r#"name: "a\nb""#, "is not a name"),
        (
            "name: probe",
            "name: chat-warm",
            "[2].name: \"chat-warm\" is",
        ),
        ("2000, bucket: cold", "0, bucket: cold", "must be above 0"),
        ("2000, bucket: cold", "2000, bucket: warm", "is taken"),
        ("cache_bucket: cold", "cache_bucket: icy", "is unknown"),
        ("cache_bucket: cold", "cache_bucket: warm", "already has"),
        ("default_policy_family: chat", "", "all three or none"),
        ("t_policy_family: any", "t_policy_family: x", "models.tiny"),
        ("[{min_tokens: 0, bucket: all}]", "[]", "0 given"),
        ("  tiny:", "  '':", "a name is empty"),
        ("frac: 1.5", "frac: -1", "0 or more"),
        ("probe,", "probe, deadline: 0s,", "deadline: must be"),
        ("probe,", "probe, deadline: 21m,", "deadline: must be"),
        ("probe,", "probe, quantom: 1,", "unknown field `quantom`"),
        (FILE, "models: {}", "no profile given"),
    ] {
        assert_rejected(&FILE.replace(before, after), expected);
    }
}

#[test]
fn classes_and_profiles_are_limited_in_number() {
    assert!(parse::<Classes>(&file(&["quantum: 1"; MAX_CLASSES])).is_ok());
    assert_rejected(&file(&["quantum: 1"; MAX_CLASSES + 1]), "list 1 to 64");

    let (_, profile) = FILE.split_once("  tiny:").unwrap();
    let models = (0..=MAX_MODEL_PROFILES).map(|model| format!("  m{model}:{profile}"));
    assert_rejected(
        &format!("models:\n{}", models.collect::<String>()),
        "at most 256",
    );
}

#[test]
fn example_4_either_threshold_makes_a_worker_busy() {
    let cold = class(None, None, 2000);
    for (batch, most) in [(Some(2000), 3000), (Some(8000), 6000), (None, 6000)] {
        assert!(!cold.is_busy(most, batch) && cold.is_busy(most + 1, batch));
    }
    assert_eq!(class(None, None, 0).threshold(None), Some(16_384));
}

#[test]
fn without_a_root_profile_requests_bind_late_in_one_class() {
    let classes: Classes = parse("worker_selection: {default: custom}").unwrap();
    assert_eq!(classes.profiles(), Classes::default().profiles());

    assert_eq!(
        classes.classify(Some("m"), Some("probe"), 9),
        ClassId::default()
    );
    let class = classes.class(ClassId::default()).unwrap();
    assert!(class.name == "default" && class.late_binding && !class.has_threshold());
}

#[test]
fn a_class_may_have_a_deadline() {
    let classes: Classes = parse(&file(&["quantum: 1, deadline: 20m"])).unwrap();
    assert_eq!(
        classes.profiles()[0].classes[0].deadline,
        Some(Duration::from_secs(1200))
    );
}
