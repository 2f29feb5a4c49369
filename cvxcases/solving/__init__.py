"""`solve`: its settings, the selection of strategies, and the loop that runs them."""
