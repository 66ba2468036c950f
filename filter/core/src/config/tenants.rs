//! The teams that share the fleet, and how a request is matched to one.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use super::checks::require_name;
use super::classes::Classes;
use crate::model::settings::{ConfigError, require, within};
use crate::model::{Headers, KEY_HEADERS, KeyHash, Refusal, Tenant, api_key_in};

const MAX_TENANTS: usize = 4096;
const MAX_KEYS: usize = 1024;
const MAX_SHARE: u32 = 1000;

/// A document's `tenants`, validated.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Tenants {
    by_name: BTreeMap<String, Arc<Tenant>>,
    by_key: BTreeMap<KeyHash, Arc<Tenant>>,
    header: Option<String>,
}

impl Tenants {
    /// In order of name.
    pub fn iter(&self) -> impl Iterator<Item = &Tenant> {
        self.by_name.values().map(|tenant| &**tenant)
    }

    /// The tenant of this name.
    pub fn named(&self, name: &str) -> Option<&Arc<Tenant>> {
        self.by_name.get(name)
    }

    /// The tenant that a request's trusted header names or, without that header, its key belongs to.
    pub fn identify(&self, headers: Headers<'_>) -> Result<&Arc<Tenant>, Refusal> {
        if let Some(header) = &self.header
            && let Some(name) = headers(header)
        {
            let tenant = self.named(&String::from_utf8_lossy(&name));
            return tenant.ok_or_else(|| Refusal::UnknownTenant(header.clone()));
        }
        // Claude Code may send a placeholder in one header, and its key in another.
        let mut values = KEY_HEADERS.into_iter().filter_map(headers);
        let tenant = values.find_map(|value| self.by_key.get(&KeyHash::of(api_key_in(&value))));
        tenant.ok_or(Refusal::InvalidKey)
    }

    /// Serde's error would print the text in a tenant's place, which may be its key.
    pub(super) fn reject_bare_keys(written: &Value) -> Result<(), ConfigError> {
        let mut tenants = written.as_object().into_iter().flatten();
        tenants.try_for_each(|(name, tenant)| {
            let place = format!("tenants.{}", name.escape_debug());
            let cure = "must be a map, such as {keys: [sha256:9f86…]}";
            require(tenant.is_object() || tenant.is_null(), &place, cure)
        })
    }

    /// A tenant's class must be known to some of `classes`, of which each pool has one.
    pub(super) fn new(
        written: BTreeMap<String, Option<Tenant>>,
        header: Option<String>,
        classes: &[&Classes],
    ) -> Result<Self, ConfigError> {
        let is_valid = written.len() <= MAX_TENANTS;
        require(is_valid, "tenants", "must be at most 4096")?;
        let header = header.map(|name| name.trim().to_ascii_lowercase());
        let is_usable = |name: &String| {
            name.parse::<http::HeaderName>().is_ok() && !KEY_HEADERS.contains(&name.as_str())
        };
        require(
            header.iter().all(is_usable),
            "tenant_header",
            "must be the name of a header that holds no API key, such as x-team",
        )?;
        let mut tenants = Self {
            header,
            ..Self::default()
        };
        for (name, tenant) in written {
            let place = format!("tenants.{}", name.escape_debug());
            require_name(&place, &name)?;
            let tenant = Tenant {
                name,
                ..tenant.unwrap_or_default()
            };
            within(&place, tenants.add(tenant.into(), classes))?;
        }
        Ok(tenants)
    }

    /// One line for each setting that locks clients out.
    pub(super) fn warnings(&self) -> Vec<String> {
        if self.by_name.is_empty() {
            return vec!["tenants lists none, so every request gets 401; to let all clients in, remove the key".into()];
        }
        let warning = |tenant: &Tenant| {
            let cause = if tenant.keys.is_empty() && self.header.is_none() {
                "has no keys, so nobody can use it; `warmpath key` makes one"
            } else if tenant.models.as_ref().is_some_and(Vec::is_empty) {
                "lists no models, so it can use none; to allow all, remove the key"
            } else {
                return None;
            };
            Some(format!("tenant {} {cause}", tenant.name))
        };
        self.iter().filter_map(warning).collect()
    }

    fn add(&mut self, tenant: Arc<Tenant>, classes: &[&Classes]) -> Result<(), ConfigError> {
        let is_valid = (1..=MAX_SHARE).contains(&tenant.share);
        require(is_valid, "share", "must be from 1 to 1000")?;
        let is_valid = tenant.keys.len() <= MAX_KEYS;
        require(is_valid, "keys", "must be at most 1024")?;
        let mut patterns = tenant.models.iter().flatten();
        require(
            patterns.all(|name| !name.is_empty() && !name.trim_end_matches('*').contains('*')),
            "models",
            "each must be a name, which may have `*` only at its end",
        )?;
        if let Some(class) = &tenant.class {
            let mut profiles = classes.iter().flat_map(|classes| classes.profiles());
            let message = format!("no policy file has the class or family {class:?}");
            require(profiles.any(|it| it.knows(class)), "class", &message)?;
        }
        for key in &tenant.keys {
            let other = self.by_key.insert(*key, tenant.clone());
            if let Some(other) = other.filter(|other| other.name != tenant.name) {
                let cause = format!("one of them is a key of `{}` too", other.name);
                return Err(ConfigError::at("keys", cause));
            }
        }
        self.by_name.insert(tenant.name.clone(), tenant);
        Ok(())
    }
}
