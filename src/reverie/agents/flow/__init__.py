"""Flow matching on chunks of actions."""
