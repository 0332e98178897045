"""From run folders to comparisons. Nothing here loads a policy, an environment or PyTorch."""
