//! What NATS itself can lose or garble.
