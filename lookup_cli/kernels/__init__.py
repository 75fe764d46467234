"""Matrix and attention kernels, written by Python for this processor and run by ggml's threads."""
