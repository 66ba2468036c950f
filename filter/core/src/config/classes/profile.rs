//! A profile is a set of classes that share a queue, and the table that leads a request to one.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::{Class, check_name};

/// The most classes in a profile. Every dispatch looks at each of them.
pub const MAX_CLASSES: usize = 64;

/// The classes of one model, or of all models that have none of their own.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(try_from = "Written")]
#[cfg_attr(feature = "schema", schemars(with = "Written"))]
pub struct Profile {
    /// None for the root or synthetic profile.
    pub model: Option<String>,
    /// In the order in which they take turns.
    pub classes: Vec<Class>,
    /// Where each valid hint leads: the name of a family or of an explicit class.
    hinted: BTreeMap<String, Ladder>,
    default: Ladder,
}

/// Classes by the fewest uncached tokens that they take, rising from 0.
type Ladder = Vec<Rung>;

#[derive(Clone, Copy, Debug, PartialEq)]
struct Rung {
    min_tokens: u64,
    class: u16,
}

/// The ladder on which every length leads to `class`.
fn only(class: u16) -> Ladder {
    vec![Rung {
        min_tokens: 0,
        class,
    }]
}

impl Profile {
    pub(super) fn synthetic() -> Self {
        Self {
            model: None,
            classes: vec![Class::synthetic()],
            hinted: BTreeMap::new(),
            default: only(0),
        }
    }

    /// Whether `hint` names one of its classes or families.
    pub(crate) fn knows(&self, hint: &str) -> bool {
        self.hinted.contains_key(hint)
    }

    /// Whether `class` is of the default family.
    pub(crate) fn is_default(&self, class: u16) -> bool {
        self.default.iter().any(|rung| rung.class == class)
    }

    pub(super) fn classify(&self, hint: Option<&str>, uncached: u32) -> u16 {
        let ladder = hint.and_then(|hint| self.hinted.get(hint));
        let mut rungs = ladder.unwrap_or(&self.default).iter();
        let rung = rungs.rfind(|rung| rung.min_tokens <= u64::from(uncached));
        rung.map_or(0, |rung| rung.class)
    }
}

#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a map of a profile's settings")]
pub(super) struct Written {
    /// The family of a request without a valid hint.
    pub default_policy_family: String,
    /// Named ranges of uncached tokens, which pick a class within a family.
    pub uncached_isl_buckets: Vec<Bucket>,
    /// 1 to 64 classes, in the order in which they take turns.
    pub policy_classes: Vec<Class>,
}

#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a map of min_tokens and bucket")]
#[cfg_attr(feature = "schema", schemars(rename = "UncachedBucket"))]
pub(super) struct Bucket {
    /// The fewest uncached tokens in the range. The first is 0, and they rise.
    min_tokens: u64,
    /// The range's name, for a class's `cache_bucket`.
    #[serde(rename = "bucket")]
    name: String,
}

impl TryFrom<Written> for Profile {
    type Error = String;

    fn try_from(written: Written) -> Result<Self, String> {
        written.check_buckets()?;
        written.check_classes()?;

        let mut hinted = BTreeMap::new();
        for (_, class) in written.numbered_classes() {
            if let Some(cell) = &class.cell {
                hinted.insert(cell.family.clone(), written.ladder(&cell.family)?);
            }
        }
        let family = &written.default_policy_family;
        let default = hinted.get(family).cloned().ok_or_else(|| {
            format!("default_policy_family: {family:?} is unknown; name some class's policy_family")
        })?;
        for (index, class) in written.numbered_classes() {
            let name = &class.name;
            if class.cell.is_none() && hinted.insert(name.clone(), only(index)).is_some() {
                return Err(format!(
                    "policy_classes[{index}].name: {name:?} also names a family; rename one"
                ));
            }
        }
        Ok(Self {
            model: None,
            classes: written.policy_classes,
            hinted,
            default,
        })
    }
}

impl Written {
    fn numbered_classes(&self) -> impl Iterator<Item = (u16, &Class)> {
        (0..=u16::MAX).zip(&self.policy_classes)
    }

    fn check_buckets(&self) -> Result<(), String> {
        check_count("uncached_isl_buckets", self.uncached_isl_buckets.len())?;
        let mut names = BTreeSet::new();
        let mut previous = None;
        for (index, Bucket { min_tokens, name }) in self.uncached_isl_buckets.iter().enumerate() {
            let place = format!("uncached_isl_buckets[{index}]");
            check_name(&format!("{place}.bucket"), name)?;
            if !names.insert(name) {
                return Err(format!("{place}.bucket: {name:?} is taken; rename one"));
            }
            match previous.replace(min_tokens) {
                None if *min_tokens != 0 => {
                    return Err(format!("{place}.min_tokens: the first must be 0"));
                }
                Some(previous) if min_tokens <= previous => {
                    return Err(format!("{place}.min_tokens: must be above {previous}"));
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn check_classes(&self) -> Result<(), String> {
        check_count("policy_classes", self.policy_classes.len())?;
        let buckets = &self.uncached_isl_buckets;
        let mut names = BTreeSet::new();
        for (index, Class { name, cell, .. }) in self.numbered_classes() {
            let place = format!("policy_classes[{index}]");
            if !names.insert(name) {
                return Err(format!("{place}.name: {name:?} is taken; rename one"));
            }
            if let Some(cell) = cell
                && !buckets.iter().any(|bucket| bucket.name == cell.bucket)
            {
                return Err(format!(
                    "{place}.cache_bucket: {:?} is unknown; add it to uncached_isl_buckets",
                    cell.bucket
                ));
            }
        }
        Ok(())
    }

    /// The one class that `family` must have for each bucket.
    fn ladder(&self, family: &str) -> Result<Ladder, String> {
        let rung = |Bucket { min_tokens, name }: &Bucket| {
            let mut matches = self.numbered_classes().filter(|(_, class)| {
                let cell = class.cell.as_ref();
                cell.is_some_and(|cell| cell.family == family && cell.bucket == *name)
            });
            match (matches.next(), matches.next()) {
                (Some((class, _)), None) => Ok(Rung {
                    min_tokens: *min_tokens,
                    class,
                }),
                (None, _) => Err(format!(
                    "policy_classes: family {family:?} has no class for bucket {name:?}; add one"
                )),
                (_, Some((second, _))) => Err(format!(
                    "policy_classes[{second}]: family {family:?} already has a class for bucket \
                     {name:?}; remove one"
                )),
            }
        };
        self.uncached_isl_buckets.iter().map(rung).collect()
    }
}

fn check_count(place: &str, count: usize) -> Result<(), String> {
    if !(1..=MAX_CLASSES).contains(&count) {
        return Err(format!("{place}: {count} given; list 1 to {MAX_CLASSES}"));
    }
    Ok(())
}
