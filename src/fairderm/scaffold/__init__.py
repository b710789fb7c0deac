"""Creation and upgrade of study directories."""
