"""Every op in plain torch, written to be read. Given float64 inputs, the kernels work in float64."""
