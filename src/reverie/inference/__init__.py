"""A trained policy at work: loaded, evaluated and recorded."""
