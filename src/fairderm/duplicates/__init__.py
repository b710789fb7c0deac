"""Near-duplicate detection: candidate search, geometric matching and pixel verification."""
