import jax


class HardExampleLog:
    def __init__(self, every):
        self.every = every

    def __call__(self, step, losses):
        if step % self.every == 0:
            on_host = jax.device_get(losses)  # HERE
            print(f"step {step}: hardest example is {on_host.argmax()}")
