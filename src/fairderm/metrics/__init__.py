"""AUC, fairness scores, intervals and permutation tests."""
