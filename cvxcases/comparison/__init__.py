"""`compare`, its result, and the worker process that runs each solver."""
