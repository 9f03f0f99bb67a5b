"""Layers and their Params, to LLVM IR, to native code."""
