//! Secrets that are empty, or hold more than a secret.
