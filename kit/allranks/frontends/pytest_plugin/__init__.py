"""The pytest plugin: `@pytest.mark.allranks` runs a test on real ranks."""
