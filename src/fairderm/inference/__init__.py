"""Prediction from raw images: calibration, features, segmentation and saliency."""
