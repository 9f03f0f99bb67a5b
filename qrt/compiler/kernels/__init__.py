"""Native kernels, each written once against the vector builder."""
