//! Reboots, live edits and bad edits, on one host.
