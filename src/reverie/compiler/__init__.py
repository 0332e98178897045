"""Runs plain PyTorch functions fast: on the tape on a CPU, and as CUDA graphs on a GPU. It knows no agent."""
