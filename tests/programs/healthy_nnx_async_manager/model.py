from flax import nnx


class Autoencoder(nnx.Module):
    def __init__(self, rngs):
        self.encode = nnx.Linear(4, 2, rngs=rngs)
        self.decode = nnx.Linear(2, 4, rngs=rngs)

    def __call__(self, x):
        return self.decode(nnx.tanh(self.encode(x)))


@nnx.jit
def train_step(model, optimizer, x):
    loss, grads = nnx.value_and_grad(lambda m: ((m(x) - x) ** 2).mean())(model)
    optimizer.update(model, grads)
    return loss
