"""ParScale's scaling test: streams against parameters, from scratch, on paired seeds."""
