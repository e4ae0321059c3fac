"""Start a controller, engines and the hub that owns them."""
