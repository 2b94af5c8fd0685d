"""GPUs: the catalogue, live readings, and what their libraries take."""
