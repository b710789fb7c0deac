"""Data set readers, the decoded image store and the phantom generator."""
