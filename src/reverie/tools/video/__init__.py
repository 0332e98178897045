"""Videos of episodes and dreams."""
