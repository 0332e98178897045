"""The blocks that an agent holds. `reverie.extend` exports them."""
