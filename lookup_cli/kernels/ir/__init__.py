"""Writing LLVM functions from Python, and compiling them."""
