//! Ingress entries that must be neither lost nor reverted.
