//! The signed header with which the shim sends a line of a batch job through the proxy.

use std::collections::BTreeMap;
use std::fmt::Write;

use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::signature;
use super::time::Time;

/// The job that a request belongs to.
///
/// Any value of the header makes a request batch work, which harms only its sender. The deadline and
/// the tenant could harm others, so they count only with a signature. The format is
/// `deadline;name=value;name=value…`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BatchMark {
    /// When the job must be done. The mark is void after that.
    pub deadline: Time,
    /// The [headers](crate::config::Config::tenant_headers) of the request that made the job.
    pub tenant: BTreeMap<String, String>,
}

impl BatchMark {
    /// The name of the request header.
    pub const HEADER: &str = "x-warmpath-batch";

    /// The header's value, signed with a `key` that only the shim and its filters know.
    pub fn sign(&self, key: &[u8; 16]) -> String {
        let encode = |text| utf8_percent_encode(text, NON_ALPHANUMERIC);
        let mut text = self.deadline.as_nanos().to_string();
        for (name, value) in &self.tenant {
            let _ = write!(text, ";{}={}", encode(name), encode(value));
        }
        signature::sign(text, key)
    }

    /// Reads a header's value, if it was signed with `key` and its deadline lies ahead.
    pub fn verify(value: &[u8], key: &[u8; 16], now: Time) -> Option<Self> {
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let mut fields = signature::verify(value, key)?.split(';');
        let deadline = Time::from_nanos(fields.next()?.parse().ok()?);
        let headers = fields.filter_map(|field| field.split_once('='));
        let tenant = headers.map(|(name, value)| (decode(name), decode(value)));
        (now < deadline).then(|| Self {
            deadline,
            tenant: tenant.collect(),
        })
    }
}
