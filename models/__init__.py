"""Small weightless example graphs, and the code that makes them."""
