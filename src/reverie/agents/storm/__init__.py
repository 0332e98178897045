"""STORM: Zhang et al. (2023), arXiv:2310.09615."""
