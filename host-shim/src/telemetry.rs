//! What the shim exports about requests: OpenTelemetry spans, and traces for `warmpath record`.

pub mod otlp;
pub mod recording;
