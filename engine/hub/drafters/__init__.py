"""How each drafter is recognised, loaded and built for a backend. `registry.py` lists them."""
