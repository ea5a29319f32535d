"""From a source's tensors to a backend's weights: fusing, adapters and calibration."""
