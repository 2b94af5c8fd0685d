pytest_plugins = ["tests.from_torch.configs", "tests.from_torch.scripts"]
