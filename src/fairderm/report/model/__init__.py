"""The account of one model, and its page and card."""
