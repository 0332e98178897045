"""Ways to run a function of tensors. They know no agent."""
