"""`hydra/launcher=sublet`. Hydra finds it through `hydra_plugins.sublet_launcher`."""
