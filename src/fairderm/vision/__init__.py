"""Backbones, augmentation, NoiseCrop and Score-CAM."""
