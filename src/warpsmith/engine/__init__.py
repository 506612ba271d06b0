"""Run a model on token ids: scheduling, the paged cache and graphs. `core.EngineCore` is its interface."""
