//! Commands that must not destroy by a slip, or report what is not so.
