"""Published protocols, each a sweep file beside a table of its published scores."""
