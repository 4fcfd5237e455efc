"""The figures that need a GPU: `make bench-gpu` measures them, and `benchmarks.gpu.publish` puts them in the manual."""
