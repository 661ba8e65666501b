"""Ends a transaction that did not simply commit, in its own process or after a crash."""
