"""Who calls the agent, and when."""
