//! Clients of the shim's endpoint discovery service that misbehave.
