//! What the node services must not lose.
