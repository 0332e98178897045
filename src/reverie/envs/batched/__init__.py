"""Environments that are already a batch: Gymnasium's vector environments, and simulators that answer in tensors."""
