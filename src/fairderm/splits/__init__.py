"""Trap sets, cluster-disjoint splits and environments."""
