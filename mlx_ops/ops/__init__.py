"""What the package computes. Each op has its checks, reference, kernel call and VJP in one file."""
