//! A profile is a set of classes that are scheduled together, and the table that selects one.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::class::{Class, Order};
use crate::config::checks::check_name;

/// The most classes in a profile. Every dispatch looks at each of them.
pub const MAX_CLASSES: usize = 64;

pub(super) const FAMILY_KEYS_GO_TOGETHER: &str = "default_policy_family, uncached_isl_buckets and policy_classes go together; set all three or none, or use default_policy_class";

/// The classes of one model, or of all models that have none of their own.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(try_from = "RawProfile")]
#[cfg_attr(feature = "schema", schemars(with = "RawProfile"))]
pub struct Profile {
    /// `None` for the root or built-in profile.
    pub model: Option<String>,
    /// The classes, in the order in which the scheduler visits them.
    pub classes: Vec<Class>,
    /// The classes for each valid hint. A hint is the name of a family or of an explicit class.
    hinted: BTreeMap<String, Family>,
    default: Family,
    /// Whether a hint that it does not know is refused, as in Dynamo's profiles without families.
    is_strict: bool,
}

/// A family's classes, sorted by `min_tokens`, which starts at 0.
type Family = Vec<Range>;

#[derive(Clone, Copy, Debug, PartialEq)]
struct Range {
    min_tokens: u64,
    class: u16,
}

/// A family in which every prompt length selects `class`.
fn only(class: u16) -> Family {
    vec![Range {
        min_tokens: 0,
        class,
    }]
}

impl Profile {
    pub(super) fn built_in() -> Self {
        Self {
            model: None,
            classes: vec![Class::built_in()],
            hinted: BTreeMap::new(),
            default: only(0),
            is_strict: false,
        }
    }

    /// Whether `hint` names one of the profile's classes or families.
    pub(crate) fn knows(&self, hint: &str) -> bool {
        self.hinted.contains_key(hint)
    }

    /// Whether a request that gives `hint` is refused.
    pub(super) fn rejects(&self, hint: &str) -> bool {
        self.is_strict && !self.knows(hint)
    }

    /// Whether `class` belongs to the default family.
    pub(crate) fn is_default(&self, class: u16) -> bool {
        self.default.iter().any(|range| range.class == class)
    }

    pub(super) fn classify(&self, hint: Option<&str>, uncached: u32) -> u16 {
        let family_ranges = hint.and_then(|hint| self.hinted.get(hint));
        let mut ranges = family_ranges.unwrap_or(&self.default).iter();
        let range = ranges.rfind(|range| range.min_tokens <= u64::from(uncached));
        range.map_or(0, |range| range.class)
    }
}

#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a map of a profile's settings")]
pub(super) struct RawProfile {
    /// In a profile without families, the class of a request that names none. A single class needs
    /// no default.
    pub default_policy_class: Option<String>,
    /// The family of a request that names no valid class or family.
    pub default_policy_family: Option<String>,
    /// 1 to 64 named ranges of uncached prompt tokens, which select a class within a family.
    pub uncached_isl_buckets: Option<Vec<UncachedBucket>>,
    /// 1 to 64 classes, in the order in which the scheduler visits them.
    pub policy_classes: Vec<Class>,
}

#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a map of min_tokens and bucket")]
pub(super) struct UncachedBucket {
    /// The fewest uncached tokens in the range. It is 0 for the first range, and rises with each.
    min_tokens: u64,
    /// The range's name, for a class's `cache_bucket`.
    #[serde(rename = "bucket")]
    name: String,
}

impl TryFrom<RawProfile> for Profile {
    type Error = String;

    fn try_from(mut raw: RawProfile) -> Result<Self, String> {
        let has_families = raw.default_policy_family.is_some();
        if has_families != raw.uncached_isl_buckets.is_some() {
            return Err(FAMILY_KEYS_GO_TOGETHER.into());
        }
        if has_families {
            if raw.default_policy_class.is_some() {
                return Err("default_policy_class: is for a profile without families; remove it, or default_policy_family".into());
            }
            raw.check_buckets()?;
        } else {
            let classes = raw.policy_classes.iter_mut();
            for class in classes.filter(|class| class.has_default_order) {
                class.order = Order::Edf { slo: None };
            }
        }
        raw.check_classes()?;

        let mut hinted = BTreeMap::new();
        for (_, class) in raw.numbered_classes() {
            if let Some(cell) = &class.cell {
                hinted.insert(cell.family.clone(), raw.family_ranges(&cell.family)?);
            }
        }
        let default = match &raw.default_policy_family {
            Some(family) => hinted.get(family).cloned().ok_or_else(|| {
                format!(
                    "default_policy_family: {family:?} is unknown; name some class's policy_family"
                )
            })?,
            None => only(raw.default_class()?),
        };
        for (index, class) in raw.numbered_classes() {
            let name = &class.name;
            if class.cell.is_none() && hinted.insert(name.clone(), only(index)).is_some() {
                return Err(format!(
                    "policy_classes[{index}].name: {name:?} also names a family; rename one"
                ));
            }
        }
        Ok(Self {
            model: None,
            classes: raw.policy_classes,
            hinted,
            default,
            is_strict: !has_families,
        })
    }
}

impl RawProfile {
    fn buckets(&self) -> &[UncachedBucket] {
        self.uncached_isl_buckets.as_deref().unwrap_or_default()
    }

    fn default_class(&self) -> Result<u16, String> {
        let Some(name) = &self.default_policy_class else {
            let error = "default_policy_class: is required with more than one class";
            return (self.policy_classes.len() == 1)
                .then_some(0)
                .ok_or_else(|| error.into());
        };
        let class = self
            .numbered_classes()
            .find(|(_, class)| class.name == *name);
        class.map(|(index, _)| index).ok_or_else(|| {
            format!("default_policy_class: {name:?} is unknown; name one of policy_classes")
        })
    }

    fn numbered_classes(&self) -> impl Iterator<Item = (u16, &Class)> {
        (0..=u16::MAX).zip(&self.policy_classes)
    }

    fn check_buckets(&self) -> Result<(), String> {
        check_count("uncached_isl_buckets", self.buckets().len())?;
        let mut previous = None;
        for (index, UncachedBucket { min_tokens, name }) in self.buckets().iter().enumerate() {
            let place = format!("uncached_isl_buckets[{index}]");
            check_name(&format!("{place}.bucket"), name)?;
            if self
                .buckets()
                .iter()
                .take(index)
                .any(|other| other.name == *name)
            {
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
        let buckets = self.buckets();
        for (index, Class { name, cell, .. }) in self.numbered_classes() {
            let place = format!("policy_classes[{index}]");
            if self
                .policy_classes
                .iter()
                .take(index.into())
                .any(|other| other.name == *name)
            {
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
    fn family_ranges(&self, family: &str) -> Result<Family, String> {
        let range = |UncachedBucket { min_tokens, name }: &UncachedBucket| {
            let mut matches = self.numbered_classes().filter(|(_, class)| {
                let cell = class.cell.as_ref();
                cell.is_some_and(|cell| cell.family == family && cell.bucket == *name)
            });
            match (matches.next(), matches.next()) {
                (Some((class, _)), None) => Ok(Range {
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
        self.buckets().iter().map(range).collect()
    }
}

fn check_count(place: &str, count: usize) -> Result<(), String> {
    if !(1..=MAX_CLASSES).contains(&count) {
        return Err(format!("{place}: {count} given; list 1 to {MAX_CLASSES}"));
    }
    Ok(())
}
