"""What one real machine needs: its control loop, its period, and learning beside it."""
